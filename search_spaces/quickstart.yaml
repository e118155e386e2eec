# Teaches pythia-14m to write positive film reviews. It runs on a laptop's CPU in a few minutes.
base:
  task: sentiment
  steps: 24
  kl.controller: adaptive
  kl.horizon: 128

trials: 8 # the two presets run first
sampler: tpe

parameters:
  kl_coef: {low: 1e-3, high: 0.1, log: true}
  target_kl: {low: 0.03, high: 0.15}
  data.batch_size: [16, 32]
  actor.mini_batch_size: [8, 16]
  reward.clip: [[0.1, 0.9], [0.25, 0.75], null] # the rewards lie between 0 and 1
  actor.lr: {low: 3e-6, high: 1e-3, log: true}
