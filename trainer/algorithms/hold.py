"""The `hold` controller, which keeps reference KL near its target.

A penalty alone cannot: Adam's steps are the same size however strong it is, so their noise sets a
floor under KL. The controller therefore sets both the penalty and a cap on the learning rate. It
works in square roots of KL, which add up as distances do, so nothing in it depends on the target's
size, the batch or the reward's scale.
"""

import math
from dataclasses import dataclass

_MEMORY = 0.5
"""Weight of the past in each running average."""
_FIRST_STEP = 1 / 32
"""Share of the learning rate for the first step, whose size nothing yet foretells."""
_APPROACH, _AT_TARGET = 0.2, 0.06
"""A step may cover this share of the way left to the target, plus this share of the whole way."""
_STIFFNESS, _MOST_EXCESS = 3, 3.0
"""The penalty grows as this power of KL over its target, up to this ratio."""


@dataclass(frozen=True, slots=True)
class Hold:
    """Running averages of what the steps so far have shown."""

    kl: float | None = None
    spread: float | None = None
    """Standard deviation of what the penalty competes with, over √(response tokens)."""
    reach: float | None = None
    """The square root of update KL for each unit of learning rate."""

    def after(self, *, kl: float, spread: float, update_kl: float | None, lr: float) -> "Hold":
        # A step of exactly zero taught nothing, and so says nothing about the learning rate.
        reach = math.sqrt(update_kl) / lr if update_kl and update_kl > 0 and lr else math.nan
        return Hold(
            _average(self.kl, kl), _average(self.spread, spread), _average(self.reach, reach)
        )

    def coef(self, target: float) -> float:
        """At the target, its optimum lies there if half of the reward's variance is learnable.

        For Gaussian rewards, all learnable, the optimum has a KL of (spread / coefficient)² / 2.
        """
        excess = min(self._used(target), _MOST_EXCESS)
        return (self.spread or 0.0) / math.sqrt(4 * target) * excess**_STIFFNESS

    def lr(self, most: float, target: float) -> float:
        if self.reach is None:
            return most * _FIRST_STEP
        covered = math.sqrt(self._used(target))
        share = _APPROACH * max(1 - covered, 0.0) + _AT_TARGET / max(covered, 1.0)
        return min(most, share * math.sqrt(target) / self.reach)

    def _used(self, target: float) -> float:
        return max(self.kl or 0.0, 0.0) / target


def _average(past: float | None, value: float) -> float | None:
    if not math.isfinite(value):
        return past
    return value if past is None else _MEMORY * past + (1 - _MEMORY) * value
