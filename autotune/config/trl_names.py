"""TRL's names for our keys."""

ARGUMENTS = {
    "seed": "seed",
    "model.gradient_checkpointing": "gradient_checkpointing",
    "data.shuffle": "shuffle_dataset",
    "rollout.n": "num_generations",
    "rollout.max_response_tokens": "max_completion_length",
    "rollout.temperature": "temperature",
    "rollout.top_p": "top_p",
    "rollout.top_k": "top_k",
    "actor.lr": "learning_rate",
    "actor.weight_decay": "weight_decay",
    "actor.max_grad_norm": "max_grad_norm",
    "actor.epochs": "num_iterations",
    "actor.clip_low": "epsilon",
    "actor.clip_high": "epsilon_high",
    "actor.dual_clip": "delta",
    "actor.entropy_coef": "entropy_coef",
}
"""Our keys whose value an argument of `GRPOConfig` takes as it is."""
TRL_NAMES = {name: key for key, name in ARGUMENTS.items()} | {
    "beta": "kl.coef",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_prompt_length": "data.max_prompt_tokens",
    "model_name_or_path": "model.path",
    "dataset_name": "data.train",
    "reward_funcs": "reward.function",
    "reward_weights": "reward.weights.function",
    "lora_r": "model.lora_rank",
    "lr_scheduler_type": "actor.lr_schedule",
    "warmup_ratio": "actor.lr_warmup_ratio",
    "use_vllm": "rollout.engine",
    "report_to": "tracking",
    "per_device_train_batch_size": "data.batch_size",
    "torch_dtype": "model.dtype",
    "bf16": "model.dtype",
    "use_peft": "model.lora_rank",
    "load_in_4bit": "model.quantization=nf4",
    "load_in_8bit": "model.quantization=int8",
    "bnb_4bit_quant_type": "model.quantization",
    "deepspeed": "strategy",
}
"""Our nearest key to each of TRL's arguments, to suggest to someone who writes one."""
NOT_OFFERED = {
    "fp16": ("float16", "model.dtype=bfloat16 takes as little memory"),
    "push_to_hub|hub_model_id": ("an upload", "`autotune export --to model` writes its folder"),
}
"""Patterns of TRL's and transformers' arguments that have no key here, what each asks for,
and the nearest thing."""
