"""Whether a run learned anything, which is another question than whether it is healthy."""

import math
from collections.abc import Sequence
from statistics import fmean, median, pstdev
from typing import Any, Literal

from autotune.config.run_config import RunConfig
from autotune.judge import curve, health
from autotune.judge.compare import CLEAR, compare
from autotune.store.run_records import RunResult, Shift, WhyNotLearned
from trainer.interface import Evaluation, Sample, lowest_reward
from trainer.signals import Signals

Standing = Literal[
    "failed",
    "unhealthy",
    "unmeasured",
    "worse",
    "one answer",
    "no gain",
    "unclear",
    "stopped",
    "healthy",
]
_WORTHWHILE_GAIN = 0.25
"""In standard deviations of one response's reward."""
_TINY_STEP = 1e-4
"""An update KL at which a run of ordinary length goes nowhere."""
_NO_SIGNAL = 0.95


def held_out_gain(pairs: Sequence[tuple[Evaluation, Evaluation]]) -> dict[str, Any]:
    """The result's `gain`, `gain_error` and `learned`, from evaluations before and after."""
    pairs = [pair for pair in pairs if all(map(health.is_measured, pair))]
    floor = lowest_reward([value for pair in pairs for one in pair for value in one.all_rewards])
    before = [value for start, _ in pairs for value in start.scores_above(floor)]
    after = [value for _, end in pairs for value in end.scores_above(floor)]
    if len(after) < 2:
        return {}
    found, spread = compare(after, before), pstdev(before + after)
    # A few prompts may all agree by chance, so their error is never taken for nothing.
    error = max(found.error, 2 * spread / len(after))
    learned: bool | None = found.outcome() == "better"
    if not learned and found.gap + CLEAR * error > _WORTHWHILE_GAIN * spread:
        learned = None
    worse = {"why_not_learned": "worse", "learned": False} if found.outcome() == "worse" else {}
    return {"gain": found.gap, "gain_error": error, "learned": learned, **worse}


def equal_length_gain(before: Evaluation, after: Evaluation) -> float | None:
    """The gain in score, less the part that the change in length explains.

    The slope of reward on length is fitted within each policy, so the gain itself is not in it.
    """
    means, covariance, variance = [], 0.0, 0.0
    for policy in (before, after):
        pairs = [p for p in zip(policy.lengths, policy.rewards, strict=True) if math.isfinite(p[1])]
        if not pairs:
            return None
        length, reward = fmean(n for n, _ in pairs), fmean(r for _, r in pairs)
        covariance += sum((n - length) * (r - reward) for n, r in pairs)
        variance += sum((n - length) ** 2 for n, _ in pairs)
        means.append((length, reward))
    longer, gain = (new - old for old, new in zip(*means, strict=True))
    if not variance:
        return None if longer else gain
    return float(gain - covariance / variance * longer)


def shifts(before: Evaluation, after: Evaluation) -> dict[str, Any]:
    """The result's `fixed` and `broke`, where both policies' responses are at hand."""
    rewards = zip(before.first_rewards, after.first_rewards, strict=True)
    gaps = [new - old for old, new in rewards] if before.responses and after.prompts else []
    found = {}
    for name, sign in (("fixed", 1), ("broke", -1)):
        if moved := {row: sign * gap for row, gap in enumerate(gaps) if sign * gap > 0}:
            row = max(moved, key=moved.__getitem__)
            was, now = (
                Sample(after.prompts[row], policy.responses[row], policy.first_rewards[row])
                for policy in (before, after)
            )
            found[name] = Shift(prompts=len(moved), before=was, after=now)
    return found


def concluded(result: RunResult, config: RunConfig, metrics: Sequence[Signals]) -> RunResult:
    """With the last word on `learned`, and the likely cause if it is not so."""
    learned, why = result.learned, None
    if result.reward_kind is None:  # Another trainer's log is all that there is.
        # Training reward also rises when prompts are learned by heart, or the reward is hacked.
        held = result.validated and _is_no_gain(result.initial_score, result.score)
        learned = curve.training_rose(metrics) and not held
    if not learned or result.returned_step == 0:
        why = _cause(result, config, metrics)
        learned = None if why in ("too_few_prompts", "unscored") else False
    return result.model_copy(update={"learned": learned, "why_not_learned": why})


def standing(result: RunResult) -> Standing:
    """The one thing to know about a returned model, of a single run or of a trial."""
    gravest_first: dict[Standing, bool] = {
        "failed": result.status == "failed",
        "unhealthy": not result.healthy,
        "unmeasured": result.why_not_learned == "unscored",
        "worse": result.why_not_learned == "worse",
        "one answer": result.one_answer and result.returned_step != 0,
        "unclear": result.why_not_learned == "too_few_prompts",
        "no gain": result.learned is False
        or result.returned_step == 0
        or _is_no_gain(result.initial_test_score, result.test_score),
        "stopped": result.status == "stopped",
    }
    return next((found for found, holds in gravest_first.items() if holds), "healthy")


def _cause(result: RunResult, config: RunConfig, metrics: Sequence[Signals]) -> WhyNotLearned:
    unmeasured = result.reward_kind is not None and result.gain is None
    alike = average(metrics, "no_signal_groups") > _NO_SIGNAL
    tiny = (step_size(result, metrics) or math.inf) < _TINY_STEP and config.actor.lr != "auto"
    surest_first: dict[WhyNotLearned, bool] = {
        "unscored": unmeasured or average(metrics, "invalid_rewards") > 1 / 2,
        "worse": result.why_not_learned == "worse" and result.returned_step != 0,
        "no_signal": alike or curve.mean(curve.values(metrics, "reward_variance")) == 0,
        "starting_model": result.returned_step == 0,
        "damaged": bool(result.problems),
        "rate_too_low": tiny and not was_held(result, config),
        "too_few_prompts": result.learned is None,
    }
    return next((why for why, holds in surest_first.items() if holds), "no_gain")


def was_held(result: RunResult, config: RunConfig) -> bool:
    """Whether the `hold` controller, and not the learning rate, is what kept the steps small."""
    return config.kl.controller == "hold" and (result.kl or 0) > config.kl.target / 2


def step_size(result: RunResult, metrics: Sequence[Signals]) -> float | None:
    """The typical update KL; where a trainer measures none, the whole run's KL over its steps."""
    # A step of exactly zero had nothing to learn from, and a KL of zero had no reference model.
    if sizes := list(filter(None, curve.values(metrics, "update_kl"))):
        return median(sizes)
    return abs(result.kl) / max(result.steps, 1) if result.kl else None


def average(metrics: Sequence[Signals], name: str) -> float:
    return curve.mean(curve.values(metrics, name)) or 0.0


def _is_no_gain(start: float | None, end: float | None) -> bool:
    return start is not None and end is not None and end <= start
