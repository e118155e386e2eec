# One guarded run of verl's GRPO on GSM8K:  autotune train examples/verl_run.yaml
# The command composes under verl 0.9.1's Hydra config. verl itself, which needs a GPU, has not
# been run with it.
steps: 100
algorithm: grpo
model.path: Qwen/Qwen2.5-0.5B-Instruct
data.train: ~/data/gsm8k/train.parquet
data.val: ~/data/gsm8k/test.parquet
data.batch_size: 256
rollout.n: 5
actor.lr: 1e-6
actor.mini_batch_size: 64
kl.placement: loss
kl.coef: 0.001
eval.every_steps: 10
eval.greedy: true
checkpoint.every_steps: 10
command:
  - ~/venvs/verl/bin/python   # verl's own environment: it needs an older transformers than we do
  - -m
  - verl.trainer.main_ppo
  - "{verl_overrides}"        # the settings above, in verl's keys
  - "{values}"                # those under outside.values, as key=value
  - trainer.default_local_dir={checkpoint_dir}
  - trainer.n_gpus_per_node={gpus}
  - trainer.nnodes=1
  - trainer.logger=[console]
  - actor_rollout_ref.rollout.tensor_model_parallel_size=1
outside:
  values:
    actor_rollout_ref.rollout.top_p: 1.0
  env:
    RAY_ADDRESS: local        # a Ray of its own, which ends with the job
    RAY_USAGE_STATS_ENABLED: 0
  resume_command:
    - "{command}"
    - trainer.resume_mode=resume_path
    - trainer.resume_from_path={checkpoint}
    # With `extra`, verl would bring back the old learning rate.
    - actor_rollout_ref.actor.checkpoint.load_contents=[model,optimizer]
  silence_s: 3600
