# PPO on grade-school maths, sized for one 80 GB GPU. It has not been run at this size.
base:
  task: gsm8k
  model.path: Qwen/Qwen2.5-0.5B-Instruct
  # data.train: train.parquet    # verl's file works as it is; the hub's data set if unset
  algorithm: ppo
  actor.lr: auto # each trial finds its own
  steps: 87 # three epochs at 256 prompts a step
  rollout: {engine: auto, n: 1, max_response_tokens: 512}
  actor: {lr_schedule: cosine, lr_warmup_ratio: 0.1, betas: [0.9, 0.95], weight_decay: 0.1}
  advantage.lam: 0.95
  data.batch_size: 256
  kl: {controller: adaptive, horizon: 4000}
  eval.prompts: 512

trials: 12

parameters:
  critic.lr: {low: 5e-6, high: 1e-5, log: true}
  kl_coef: {low: 5e-4, high: 0.1, log: true}
  target_kl: {low: 0.03, high: 0.08}
  actor.mini_batch_size: [32, 64, 128, 256]
  actor.epochs: {low: 1, high: 2}
