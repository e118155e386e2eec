"""The penalty of the `hold` controller, which keeps reference KL near its target.

A penalty alone cannot: Adam's steps are the same size however strong it is, so their noise sets a
floor under KL. Whatever drives the trainer must also keep the steps small near the target.
"""

import math
from dataclasses import dataclass

_MEMORY = 0.5
"""Weight of the past in each running average."""
_STIFFNESS, _MOST_EXCESS = 3, 3.0
"""The penalty grows as this power of KL over its target, up to this ratio."""


@dataclass(frozen=True, slots=True)
class Hold:
    """Running averages of what the steps so far have shown."""

    kl: float | None = None
    spread: float | None = None
    """Standard deviation of what the penalty competes with, over √(response tokens)."""

    def after(self, *, kl: float, spread: float) -> "Hold":
        return Hold(_average(self.kl, kl), _average(self.spread, spread))

    def coef(self, target: float) -> float:
        """At the target, its optimum lies there if half of the reward's variance is learnable.

        For Gaussian rewards, all learnable, the optimum has a KL of (spread / coefficient)² / 2.
        """
        excess = min(max(self.kl or 0.0, 0.0) / target, _MOST_EXCESS)
        return (self.spread or 0.0) / math.sqrt(4 * target) * excess**_STIFFNESS


def _average(past: float | None, value: float) -> float | None:
    if not math.isfinite(value):
        return past
    return value if past is None else _MEMORY * past + (1 - _MEMORY) * value
