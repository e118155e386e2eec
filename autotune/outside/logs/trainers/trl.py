"""TRL's log: its console, its keys, and how to act on advice."""

from autotune.outside.logs.log_format import ITEM, LineFormat, LogRow, Resume, TrainerLog

_SMALLER_BATCHES = "per_device_train_batch_size=<half> gradient_accumulation_steps=<twice>"
_RESUME = Resume(
    "<output_dir>/checkpoint-{step}",
    "trainer.train(resume_from_checkpoint={path!r})",
    "cp -r {quoted} {quoted}-restart\nrm {quoted}-restart/scheduler.pt\n"
    "trainer.train(resume_from_checkpoint={copy!r})",
    "A saved schedule brings back the old learning rate. Without it the optimizer and the "
    "schedule start afresh: confirm it in learning_rate. Under DeepSpeed, load the weights as "
    "the model instead.",
)


def _console(line: str) -> LogRow | None:
    """`{'loss': 0.1, 'reward': '0.4', 'epoch': 0.02}`"""
    start, end = line.find("{'"), line.rfind("}")
    if not 0 <= start < end:
        return None
    values = dict(ITEM.findall(line, start, end + 1))
    # Config dumps and sample text are dicts too, but they carry no place in the run.
    placed = not values.keys().isdisjoint(("epoch", "step", "global_step", "episode"))
    trained = "loss" in values and ("reward" in values or "learning_rate" in values)
    return LogRow(values) if placed or trained or "train_runtime" in values else None


TRL = TrainerLog(
    "trl",
    line_formats=(LineFormat("trl-console", _console, steps_from_bar=True),),
    known_by=("learning_rate completion_length",),
    keys={
        "no_signal_groups": "frac_reward_zero_std",
        "response_tokens": "completions/mean_length",
        "truncated": "completions/clipped_ratio",
        "tool_calls": "tools/call_frequency",
        "tool_errors": "tools/failure_frequency",
        "clip_fraction": "clip_ratio/region_mean",
    },
    settings={
        "lr": "learning_rate={}",
        "kl": "beta={}",
        "length": "max_completion_length={}",
        "entropy": "entropy_coef={}",
        "correction": "vllm_importance_sampling_correction=True",
        "memory": _SMALLER_BATCHES,
    },
    resume=_RESUME,
)

TRL_PPO = TrainerLog(
    "trl-ppo",
    known_by=("objective/scores", "objective/rlhf_reward", "objective/kl", "objective/kl_coef"),
    keys={
        "reward": "objective/scores | env/reward_mean ppo/mean_scores objective/rlhf_reward",
        "reward_variance": "| env/reward_std",
        "kl": "| objective/kl",
        "update_kl": "policy/approxkl_avg ppo/policy/approxkl",
        "entropy": "policy/entropy_avg ppo/policy/entropy | objective/entropy",
        "response_tokens": "| tokens/responses_len_mean",
        "policy_loss": "loss/policy_avg ppo/loss/policy",
        "value_loss": "loss/value_avg ppo/loss/value",
        "explained_variance": "ppo/val/var_explained",
        "clip_fraction": "policy/clipfrac_avg ppo/policy/clipfrac",
        "lr": "| ppo/learning_rate",
        "kl_coef": "objective/kl_coef",
    },
    settings={
        "lr": "learning_rate={}",
        "kl": "kl_coef={}",
        "length": "response_length={}",
        "memory": _SMALLER_BATCHES,
    },
    resume=_RESUME,
)
