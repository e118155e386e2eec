base: run.yaml
trials: 8
parameters:
  kl.coef: {low: 1e-3, high: 0.3, log: true}
  data.batch_size: [2, 4, 8]
