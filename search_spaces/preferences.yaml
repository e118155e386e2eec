# PPO against a reward model learned from preference pairs, sized for one 80 GB GPU.
# It has not been run at this size. First make the data and the reward model:
#   autotune data prepare pairs.jsonl -o data
#   autotune reward train data --model Qwen/Qwen2.5-0.5B-Instruct -o reward-model
base:
  model.path: Qwen/Qwen2.5-0.5B-Instruct
  data: {train: data/train.parquet, val: data/val.parquet, test: data/test.parquet, batch_size: 256}
  reward: {model: reward-model, normalize: true, missing_eos_penalty: 1}
  critic.path: reward-model # it must share the policy's tokenizer
  steps: 100
  rollout.max_response_tokens: 256
  advantage.lam: 0.95
  actor.lr: auto # each trial finds its own
  kl.controller: hold # a learned reward can be hacked, so KL is held at its target
  eval.prompts: 512

trials: 12
kl_budget: 0.3 # a trial that drifts further cannot win

parameters:
  target_kl: {low: 0.02, high: 0.2, log: true}
  actor.mini_batch_size: [32, 64, 128]
  reward.clip: [[-1, 1], [-2, 2], null]
