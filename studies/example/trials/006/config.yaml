task: arithmetic
seed: 0
steps: 30
epochs: null
algorithm: grpo
workers: 1
strategy: ddp
model:
  path: null
  revision: null
  adapter: null
  reference: start
  lora_rank: 0
  lora_alpha: null
  target_modules: all-linear
  device: auto
  dtype: auto
  max_tokens: null
  gradient_checkpointing: false
  fast_path: true
  compile: false
data:
  train: null
  val: null
  test: null
  history: null
  batch_size: 16
  max_prompt_tokens: 512
  long_prompts: filter
  prompt_column: null
  answer_column: null
  response_column: null
  bad_rows: error
  chat_template: true
  system_prompt: null
rollout:
  engine: auto
  n: 8
  max_response_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop: []
  importance_cap: 2.0
  gpu_memory_utilization: 0.5
reward:
  grader: null
  function: null
  with_prompt: false
  timeout_s: 30.0
  workers: 1
  model: null
  model_label: null
  model_max_tokens: null
  judge:
    url: null
    model: null
    rubric: Rate how correct and helpful the response is.
    scale: 10
    api_key_env: null
    timeout_s: 60.0
    retries: 3
    patience_s: 300.0
    concurrency: 8
  weights:
    grader: 1.0
    function: 1.0
    model: 1.0
    judge: 1.0
  allow_constant: false
  clip: null
  normalize: false
  missing_eos_penalty: 0.0
  overlong_buffer_tokens: 0
  overlong_penalty: 1.0
  monitor: null
actor:
  lr: 0.03
  betas: [0.9, 0.999]
  weight_decay: 0.01
  max_grad_norm: 1.0
  lr_schedule: constant
  lr_warmup_ratio: 0.0
  lr_warmup_steps: 0
  min_lr_ratio: 0.0
  mini_batch_size: 8
  epochs: 1
  loss: clip
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  entropy_coef: 0.0
  loss_aggregation: token-mean
critic:
  lr: 0.001
  betas: [0.9, 0.999]
  weight_decay: 0.01
  max_grad_norm: 1.0
  lr_schedule: constant
  lr_warmup_ratio: 0.0
  lr_warmup_steps: 0
  min_lr_ratio: 0.0
  shared: false
  path: null
  clip: 0.5
  loss_weight: 0.5
  warmup_steps: 0
kl:
  coef: 0.009583
  loss_coef: null
  placement: loss
  estimator: k1
  loss_estimator: k3
  controller: fixed
  target: 0.1
  horizon: 10000.0
  smoothing: 0.9
  final_coef: null
  final_target: null
advantage:
  gamma: 1.0
  lam: 1.0
  divide_by_std: true
  filter_groups: false
  max_refills: 4
eval:
  prompts: 256
  every_steps: null
  greedy: false
  n: 1
  pass_reward: 1.0
parallel:
  offload: false
  timeout_s: 1800.0
  heartbeat_s: 60.0
  placement_timeout_s: 300.0
  max_restarts: 3
preset: null
tracking: []
changes: []
ignore_keys: []
accept_changes: null
watchdog:
  mode: auto
  reward_kind: auto
  table:
    check_steps: 4
    warmup_steps: 10
    kl_high: 0.15
    kl_high_factor: 1.5
    kl_elevated: 0.1
    kl_elevated_factor: 1.2
    kl_runaway: 0.2
    kl_runaway_checks: 5
    kl_critical: 0.3
    kl_low: 0.01
    kl_low_factor: 0.8
    kl_unsteady: 0.08
    kl_unsteady_spread: 0.02
    kl_unsteady_factor: 0.8
    kl_variance: 0.05
    entropy_low: 0.2
    entropy_note: 1.0
    entropy_coef: 0.01
    collapse_entropy: 0.1
    collapse_fall: 0.4
    collapse_factor: 2.0
    reward_variance: 2.0
    reward_hacking: 5.0
    reward_flat_checks: 3
    reward_flat_factor: 0.9
    max_epochs: 4
    value_loss: 0.5
    explained_variance: 0.8
    critic_diverged_factor: 10.0
    perplexity_factor: 1.5
  detectors:
    sigmas: 4.0
  guard:
    form: auto
    max_copy_gb: 8.0
    target_kl: null
    max_lr_factor: 1.0
  gate:
    max_steps: 30
  recovery:
    max_rollbacks: 3
  snapshots:
    keep: 6
    every_steps: 2
    memory_gb: 16.0
  health:
    sigmas: 3.0
    far_drift: 1.0
    max_forgetting: 1.9
checkpoint:
  every_steps: 50
  every_seconds: 900.0
  save_model: true
  keep_gb: 4.0
notify:
  command: null
  webhook: null
  timeout_s: 10.0
command: null
outside:
  resume_command: null
  cwd: null
  score: auto
  score_sets: []
  silence_s: null
  grace_s: 20.0
  max_restarts: 2
