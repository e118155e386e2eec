# GRPO on grade-school maths, sized for one 80 GB GPU. It has not been run at this size.
base:
  task: gsm8k
  model.path: Qwen/Qwen2.5-0.5B-Instruct
  # data.train: train.parquet    # verl's file works as it is; the hub's data set if unset
  algorithm: grpo
  steps: 100
  rollout: {engine: auto, n: 8, max_response_tokens: 512}
  actor.lr: auto # each trial finds its own
  kl.placement: loss
  eval.prompts: 512

trials: 12

parameters:
  kl_coef: {low: 5e-4, high: 0.1, log: true}
  data.batch_size: [64, 128]
  actor.mini_batch_size: [16, 32, 64]
  actor.clip_high: {low: 0.2, high: 0.3}
