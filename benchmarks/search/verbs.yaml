# As wide, for a pretrained model. benchmarks/verbs.py adds the task's settings.
base:
  model.path: EleutherAI/pythia-14m
  eval.every_steps: 4

baselines: []

parameters:
  actor.lr: {low: 1e-7, high: 1e-3, log: true}
  kl.coef: {low: 1e-4, high: 1, log: true}
  actor.entropy_coef: {low: 1e-4, high: 0.3, log: true}
  actor.epochs: [1, 2]
