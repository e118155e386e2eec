# One guarded run of a TRL script (pip install trl):  autotune train examples/trl_run.yaml
steps: 40
actor.lr: 1e-3
kl.coef: 0.001
command:
  - "{python}"
  - trl_grpo.py
  - --output_dir={checkpoint_dir}
  - --max_steps={steps}
  - --seed={seed}
  - --learning_rate={actor.lr}
  - --beta={kl.coef}
  - --top_p={top_p}
outside:
  cwd: .                      # this file's folder
  values: {top_p: 1.0}        # any setting of the script that autotune has no key for
  resume_command: ["{command}", "--resume_from_checkpoint={checkpoint}"]
  silence_s: 900
