# PPO against a reward model, at toy size. docs/preferences.md has the commands.
model.path: EleutherAI/pythia-14m
data: {train: pairs.csv, batch_size: 32}
reward: {model: runs/reward-model, normalize: true}
rollout.max_response_tokens: 8
kl: {controller: hold, target: 0.5}
actor.lr: 1e-4
critic.lr: 1e-4
steps: 24
