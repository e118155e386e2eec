# A tiny model learns addition. It needs no download, and a trial takes seconds.
base:
  task: arithmetic
  algorithm: grpo
  actor.lr: auto # each trial finds its own

trials: 12

parameters:
  kl_coef: {low: 1e-4, high: 0.3, log: true}
  data.batch_size: [8, 16, 32]
  actor.epochs: [1, 2, 3]
