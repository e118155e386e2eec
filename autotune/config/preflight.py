"""Warnings, before compute is spent, about settings that cannot do what they seem to."""

import math
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from autotune.config.run_config import RunConfig
from autotune.config.search_space import SearchSpace

_MOST_ERROR = 0.2
"""The adaptive controller clips its relative error to this."""
_LEAST_USEFUL_FACTOR = 1.25
_RUNAWAY_FACTOR = 1000


def _one_update(config: RunConfig) -> bool:
    whole_batch = config.actor.mini_batch_size in (None, config.data.batch_size)
    return whole_batch and config.actor.epochs == 1 and config.rollout.engine == "native"


def _loss_coef_alone(config: RunConfig) -> bool:
    return config.kl.placement == "loss" and config.kl.loss_coef is not None


# Keys, when they have no effect, and why.
_INERT: list[tuple[str, Callable[[RunConfig], bool], str]] = [
    (
        "kl.target kl.final_target kl.horizon",
        lambda config: config.kl.controller == "fixed",
        "the KL controller is fixed; set kl.controller to adaptive",
    ),
    (
        "kl.coef kl.final_coef kl.target kl.horizon kl.controller",
        _loss_coef_alone,
        "kl.loss_coef is set, and the penalty is in the loss alone",
    ),
    (
        "kl.loss_coef kl.loss_estimator",
        lambda config: config.kl.placement == "reward",
        "the KL penalty is not in the loss; set kl.placement",
    ),
    (
        "critic.* advantage.gamma advantage.lam",
        lambda config: config.algorithm == "grpo",
        "GRPO has no critic",
    ),
    ("advantage.divide_by_std", lambda config: config.algorithm == "ppo", "only GRPO uses it"),
    (
        "actor.clip_low actor.clip_high actor.dual_clip",
        _one_update,
        "with one update a step, the probability ratio is always 1",
    ),
    (
        "model.lora_alpha model.target_modules",
        lambda config: config.model.lora_rank == 0,
        "model.lora_rank is 0",
    ),
    (
        "reward.overlong_penalty",
        lambda config: config.reward.overlong_buffer_tokens == 0,
        "reward.overlong_buffer_tokens is 0",
    ),
    (
        "model.max_tokens model.gradient_checkpointing model.fast_path model.compile",
        lambda config: True,
        "it changes speed and memory, but not the score",
    ),
    ("watchdog.*.*", lambda config: config.watchdog.mode == "off", "the watchdog is off"),
]


def preflight(space: SearchSpace, rewards: tuple[float, float] | None = None) -> list[str]:
    """`rewards` is the lowest and the highest reward that a probe saw."""
    if space.base.command:
        return []  # another trainer gives the keys its own meanings
    warnings = list(_inert_parameters(space))
    if "seed" in space.parameters:
        warnings.append(
            "`seed` is swept, which only finds a lucky run; --confirm tries fresh seeds"
        )
    warnings += [*_horizon(space.corners), *_magnified_kl(space.corners)]
    if rewards and "reward.clip" in space.parameters:
        warnings += _wide_clips(space.corners, *rewards)
    return warnings


def preflight_run(config: RunConfig) -> list[str]:
    return [] if config.command else [*_horizon([config]), *_magnified_kl([config])]


def _inert_parameters(space: SearchSpace) -> Iterator[str]:
    for key in space.parameters:
        for patterns, inert, reason in _INERT:
            named = any(fnmatchcase(key, pattern) for pattern in patterns.split())
            if named and all(map(inert, space.corners)):
                yield f"`{key}` is swept but cannot matter: {reason}"
                break


def _horizon(configs: Sequence[RunConfig]) -> Iterator[str]:
    """How far the adaptive controller can move the coefficient over a whole run."""
    # With `epochs`, the number of steps is not known until the data is read.
    adaptive = [c for c in configs if c.kl.controller == "adaptive" and c.epochs is None]
    if not adaptive:
        return
    config = max(adaptive, key=_log_reach)
    responses = config.data.batch_size * config.rollout.n
    setting = f"`kl.horizon` is {config.kl.horizon:g}, with {responses} responses a step"
    advice = f"try about {responses * config.steps // 6 or 1}"
    if _log_reach(config) < math.log(_LEAST_USEFUL_FACTOR):
        yield (
            f"{setting}: in {config.steps} steps the KL coefficient can move only "
            f"{math.expm1(_log_reach(config)):.1%}, so `kl.target` hardly matters; {advice}"
        )
    elif responses >= config.kl.horizon / 2 and _log_reach(config) > math.log(_RUNAWAY_FACTOR):
        yield (
            f"{setting}: the KL coefficient can move {_step_reach(config):.0%} a step, "
            f"and run away; {advice}"
        )


def _step_reach(config: RunConfig) -> float:
    return _MOST_ERROR * config.data.batch_size * config.rollout.n / config.kl.horizon


def _log_reach(config: RunConfig) -> float:
    return config.steps * math.log1p(_step_reach(config))


def _magnified_kl(configs: Sequence[RunConfig]) -> Iterator[str]:
    if all(
        c.algorithm == "grpo"
        and c.kl.placement != "loss"
        and c.advantage.divide_by_std
        and c.kl.coef
        for c in configs
    ):
        yield (
            "with the KL penalty in the reward, GRPO scales it to unit size in every group whose "
            "scores are equal, whatever `kl.coef` is; set kl.placement to loss"
        )


def _wide_clips(configs: Sequence[RunConfig], low: float, high: float) -> Iterator[str]:
    clips = sorted({config.reward.clip for config in configs if config.reward.clip})
    if wide := [f"[{a:g}, {b:g}]" for a, b in clips if a <= low and high <= b]:
        yield (
            f"`reward.clip` {' and '.join(wide)} would clip none of the rewards seen, "
            f"which lie between {low:.3g} and {high:.3g}"
        )
