# Teaches pythia-14m to write positive film reviews. It runs on a laptop's CPU in a few minutes.
base:
  task: sentiment
  steps: 32
  eval.every_steps: 16
  eval.prompts: 128 # with fewer, trials that really differ would tie
  kl.controller: hold # the reward is a classifier, which can be fooled, so KL is held at its target
  actor.lr: auto

trials: 7 # this base and the two presets run first
sampler: tpe
pruning.first_check: 0.5

parameters:
  target_kl: {low: 0.4, high: 1.2, log: true}
  actor.mini_batch_size: [8, 16]
  reward.clip: [[0.1, 0.9], null] # the rewards lie between 0 and 1
