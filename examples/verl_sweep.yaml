# A sweep of verl itself:  autotune sweep examples/verl_sweep.yaml
base: verl_run.yaml
trials: 8
baselines: []
resources: {gpus: 1}          # for each trial
parameters:
  actor.lr: {low: 3e-7, high: 5e-6, log: true}
  kl.coef: {low: 2e-4, high: 0.01, log: true}
  outside.values.actor_rollout_ref.rollout.top_p: [0.95, 1.0]
