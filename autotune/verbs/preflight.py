"""Warnings, before compute is spent, about settings that cannot do what they seem to."""

import math
from collections.abc import Iterator, Sequence

from autotune.config import keys
from autotune.config.run_config import RunConfig
from autotune.config.search_space import SearchSpace
from autotune.outside.trl.export import to_trl
from autotune.outside.verl.export import to_verl
from trainer.algorithms.registry import algorithm_named
from trainer.section import Is

_MOST_ERROR = 0.2
"""The adaptive controller clips its relative error to this."""
_LEAST_USEFUL_FACTOR = 1.25
_RUNAWAY_FACTOR = 1000


def preflight(space: SearchSpace, rewards: tuple[float, float] | None = None) -> list[str]:
    """`rewards` is the lowest and the highest reward that a probe saw."""
    if space.base.command:
        return preflight_run(space.base)  # another trainer gives the keys its own meanings
    warnings = [*_ignored(space.base), *_inert_parameters(space), *_incomparable(space)]
    if "seed" in space.parameters:
        warnings.append(
            "`seed` is swept, which only finds a lucky run; --confirm tries fresh seeds"
        )
    warnings += [
        *_idle_controller(space.corners),
        *_horizon(space.corners),
        *_magnified_kl(space.corners),
    ]
    if rewards and "reward.clip" in space.parameters:
        warnings += _wide_clips(space.corners, *rewards)
    return warnings


def preflight_run(config: RunConfig) -> list[str]:
    if config.command:
        return [*_ignored(config), *_not_passed_on(config, config.command)]
    checks = (_idle_controller, _horizon, _magnified_kl)
    return [*_ignored(config), *(warning for check in checks for warning in check([config]))]


def _ignored(config: RunConfig) -> Iterator[str]:
    if config.ignore_keys:
        yield f"training goes on without {', '.join(config.ignore_keys)}, as `ignore_keys` says"


def _not_passed_on(config: RunConfig, command: Sequence[str]) -> Iterator[str]:
    for placeholder, export in (("{verl_overrides}", to_verl), ("{trl_arguments}", to_trl)):
        missing = (
            [item.partition("=")[0] for item in export(config).missing]
            if placeholder in command
            else []
        )
        if lost := [key for key in missing if f"{{{key}}}" not in " ".join(command)]:
            yield f"`{placeholder}` cannot pass on {', '.join(lost)}, so the trainer is not told"


def _has_no_say(config: RunConfig) -> bool:
    return config.kl.placement == "loss" and config.kl.loss_coef is not None


def _idle_controller(configs: Sequence[RunConfig]) -> Iterator[str]:
    if all(config.kl.controller != "fixed" and _has_no_say(config) for config in configs):
        yield (
            f"the {configs[0].kl.controller} KL controller does nothing: the penalty is in the "
            "loss, where `kl.loss_coef` fixes its weight; set kl.coef in its place"
        )


def _inert_parameters(space: SearchSpace) -> Iterator[str]:
    for key in space.parameters:
        for fact in keys.inert_when(key):
            if all(map(fact.when, space.corners)):
                yield f"`{key}` is swept but cannot matter: {fact.reason}"
                break


def _incomparable(space: SearchSpace) -> Iterator[str]:
    objective = space.settings.objective
    for key in keys.incomparable(space.parameters, keys.flatten(space.base), objective):
        cure = "rank by a fixed `objective`, such as `monitor` or one reward component"
        if keys.marked(key, Is.PROMPTS):
            cure = "set data.val and data.test" if key == "data.train" else "keep it fixed"
        if keys.marked(key, Is.SAMPLING):
            cure = "set eval.greedy=true, so that all are validated alike"
        yield f"`{key}` is swept, so each trial's {objective} measures something else; {cure}"


def _horizon(configs: Sequence[RunConfig]) -> Iterator[str]:
    """How far the adaptive controller can move the coefficient over a whole run."""
    # With `epochs`, the number of steps is not known until the data is read.
    adaptive = [c for c in configs if c.kl.controller == "adaptive" and c.epochs is None]
    if not (adaptive := [config for config in adaptive if not _has_no_say(config)]):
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
        "divide_by_std" in algorithm_named(c.algorithm).reads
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
