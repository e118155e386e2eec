# A tiny model learns addition. It needs no download, and a trial takes seconds.
base:
  task: arithmetic
  algorithm: grpo

trials: 12

parameters:
  actor.lr: {low: 1e-5, high: 3e-2, log: true}
  kl_coef: {low: 1e-4, high: 0.3, log: true}
  actor.mini_batch_size: [8, 16]
