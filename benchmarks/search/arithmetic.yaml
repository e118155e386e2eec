# A wide space, as somebody who knows nothing about the task would write it.
# The batch is fixed, so that every step samples and scores the same number of responses.
base:
  task: arithmetic
  tracking: []
  checkpoint.save_model: false

# The presets would start from the task's tuned learning rate, which the other arms are not given.
baselines: []

parameters:
  algorithm: [ppo, grpo]
  actor.lr: {low: 1e-5, high: 1e-1, log: true}
  critic.lr: {low: 1e-5, high: 1e-1, log: true}
  kl.coef: {low: 1e-4, high: 1, log: true}
  actor.entropy_coef: {low: 1e-4, high: 0.3, log: true}
  actor.epochs: [1, 2]
