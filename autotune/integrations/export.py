"""What the exports to other trainers share. Each is a pure function of a run config."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from autotune.config import keys
from autotune.config.run_config import RunConfig
from trainer.algorithms.registry import algorithm_named

# These say how autotune runs, watches or measures a job, not what the job learns.
_OUR_MACHINERY = (
    "task",
    "preset",
    "tracking",
    "command",
    "workers",
    "strategy",
    "watchdog.",
    "checkpoint.",
    "notify.",
    "outside.",
    "parallel.",
    "eval.",
    "data.test",
    "data.bad_rows",
    "model.device",
    "model.dtype",
    "model.fast_path",
    "reward.allow_constant",
    "reward.monitor",
    "reward.timeout_s",
)
_GPU_TOKENS = 16384


@dataclass(frozen=True)
class Export:
    settings: dict[str, object]
    """In the other trainer's keys and values."""
    missing: list[str]
    """`key=value` for each setting that the other trainer has no counterpart for."""
    warnings: list[str]
    """Where the other trainer will learn differently."""


def in_effect(config: RunConfig, key: str) -> bool:
    """Whether `key` changes anything, given the rest of the config."""
    kl, algorithm = config.kl, algorithm_named(config.algorithm)
    conditions = {
        ("critic.",): algorithm.needs_critic,
        ("advantage.gamma",): "gamma" in algorithm.reads,
        ("advantage.lam",): "lam" in algorithm.reads,
        ("critic.loss_weight",): config.critic.shared,
        ("advantage.divide_by_std",): "divide_by_std" in algorithm.reads,
        ("advantage.max_refills",): config.advantage.filter_groups,
        ("kl.estimator",): kl.placement != "loss",
        ("kl.loss_",): kl.placement != "reward",
        ("kl.target", "kl.horizon", "kl.final_target"): kl.controller != "fixed",
        ("kl.smoothing",): kl.controller == "moving_average",
        ("actor.min_lr_ratio",): config.actor.lr_schedule == "cosine",
        ("critic.min_lr_ratio",): config.critic.lr_schedule == "cosine",
        ("model.lora_alpha", "model.target_modules"): config.model.lora_rank > 0,
        ("reward.overlong_",): config.reward.overlong_buffer_tokens > 0,
        ("rollout.importance_cap",): config.rollout.engine != "native",
        # Exported as false, these would take away what makes the user's own job fit or run fast.
        ("model.gradient_checkpointing",): config.model.gradient_checkpointing,
        ("model.compile",): config.model.compile,
        ("parallel.offload",): config.parallel.offload,
        ("rollout.gpu_memory_utilization",): config.rollout.engine == "vllm",
    }
    return all(holds for prefixes, holds in conditions.items() if key.startswith(prefixes))


def token_budget(config: RunConfig) -> tuple[int, int]:
    """Tokens in a micro-batch, which is never less than the longest sequence; and that length."""
    longest = config.data.max_prompt_tokens + config.rollout.max_response_tokens
    return max(config.model.max_tokens or _GPU_TOKENS, longest), longest


def left_over(config: RunConfig, carried: Collection[str]) -> list[str]:
    """The settings in effect that are not among `carried`, and that someone has changed."""
    defaults = keys.flatten(RunConfig())
    return [
        f"{key}={value}"
        for key, value in keys.flatten(config).items()
        if value != defaults.get(key)
        and in_effect(config, key)
        and (keys.open_parent(key) or key) not in carried
        and not key.startswith(_OUR_MACHINERY)
    ]


def shared_warnings(config: RunConfig, trainer: str) -> Iterator[str]:
    if config.watchdog.mode in ("auto", "table") and not config.command:
        yield (
            f"{trainer} has no step guard and no rollback, so a step that autotune would have "
            "undone stands. Run it under `command:`, or watch it with `autotune doctor --follow`."
        )
    if config.kl.final_coef is not None or config.kl.final_target is not None:
        yield f"{trainer} has no schedule for the KL coefficient or target: they keep their start."
    if config.changes:
        yield f"{trainer} cannot follow `changes`: the starting values hold for the whole run."
    reward = config.reward
    if reward.clip or reward.normalize or reward.missing_eos_penalty:
        yield (
            f"{trainer} does not clip, normalise or penalise a missing end-of-text in the reward; "
            "do that in your reward function."
        )
    if config.rollout.engine == "replay":
        yield f"{trainer} samples fresh responses; it cannot learn from stored ones."
