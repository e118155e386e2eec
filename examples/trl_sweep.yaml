# A sweep of a TRL script (pip install trl):  autotune sweep examples/trl_sweep.yaml
base: trl_run.yaml
trials: 6
baselines: []
parameters:
  actor.lr: {low: 1e-4, high: 1e-2, log: true}
  kl.coef: {low: 1e-4, high: 0.1, log: true}
  outside.values.top_p: [0.95, 1.0]
