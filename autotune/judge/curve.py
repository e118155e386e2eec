"""What a trainer's curves show, where there are no held-out responses to compare."""

import math
from collections.abc import Sequence
from statistics import fmean

from autotune.judge.compare import Comparison
from autotune.watchdog.noise import bend_noise, noise, sampling_error
from trainer.signals import Signals

_WINDOW = 10
"""Most records whose training reward stands in for a validation."""
_SMALLEST_FALL = 0.1
"""A share of the starting level. A very smooth curve would make any fall a clear one."""


def values(records: Sequence[Signals], name: str) -> list[float]:
    found = (getattr(record, name) for record in records)
    return [value for value in found if value is not None and math.isfinite(value)]


def mean(numbers: Sequence[float]) -> float | None:
    return fmean(numbers) if numbers else None


def ends(records: Sequence[Signals], *, validated: bool) -> tuple[list[float], list[float]]:
    """What scores the first policy and the last: a validation each, or some training rewards."""
    rewards, scores = values(records, "reward"), values(records, "score")
    if not validated:
        window = max(1, min(_WINDOW, len(rewards) // 4))
        return rewards[:window], rewards[-window:]
    starts = [one.score for one in records if one.policy_step == 0 and one.score is not None]
    # With no training on record, the policy is the starting model.
    return starts[:1], scores[-1:] if len(scores) > len(starts) else starts[: not rewards]


def setbacks(records: Sequence[Signals], sigmas: float, *, validated: bool) -> list[str]:
    """A fall from the very start, which a detector cannot see for lack of a good stretch."""
    if len(rewards := values(records, "reward")) < 3:
        return []
    first, last = ends(records, validated=False)
    name, error = "training reward", bend_noise(rewards) / math.sqrt(len(first))
    if validated and all(scores := ends(records, validated=True)):
        name, (first, last) = "validation score", scores
        # 4 right answers of 30 falling to 2 is luck, however smooth the training reward is.
        error = max(error, sampling_error(values(records, "score"), fmean(first + last)))
    before, after = fmean(first), fmean(last)
    clear = Comparison(after - before, math.sqrt(2) * error).outcome(sigmas) == "worse"
    seen = f"{name} fell from {before:.3g} at the start to {after:.3g}"
    return [seen] if clear and before - after > _SMALLEST_FALL * abs(before) else []


def training_rose(records: Sequence[Signals]) -> bool:
    """From the first third of the run to the last."""
    rewards = values(records, "reward")
    if (size := len(rewards) // 3) < 2:
        return False
    rise = fmean(rewards[-size:]) - fmean(rewards[:size])
    return Comparison(rise, noise(rewards) * math.sqrt(2 / size)).outcome() == "better"
