"""Whether one model is better than another. Every such question is answered here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

Outcome = Literal["better", "worse", "same", "unmeasured"]
CLEAR = 2.0
"""Standard errors beyond which a gap is not put down to luck."""


@dataclass(frozen=True)
class Comparison:
    gap: float
    """The first model's mean less the second's; NaN if that could not be measured."""
    error: float
    """One standard error of `gap`."""
    prompts: int = 0
    """How many pairs it rests on; 0 where only the two means are known."""

    @property
    def lead(self) -> float:
        """The gap, in the standard errors that it would have if the models were alike.

        Each prompt's difference would then have been as likely to go the other way. So `k` rare
        successes against none lead by the root of `k`, and one wild reward by no more than 1.
        """
        variance, count = self.error * self.error, self.prompts
        if count:
            variance = (variance * (count - 1) + self.gap * self.gap) / count
        if not variance:
            return math.copysign(math.inf, self.gap) if self.gap else 0.0
        return self.gap / math.sqrt(variance)

    def outcome(self, sigmas: float = CLEAR) -> Outcome:
        if math.isnan(self.gap):
            return "unmeasured"
        if abs(self.lead) > sigmas:
            return "better" if self.gap > 0 else "worse"
        return "same"


def compare(first: Sequence[float], second: Sequence[float]) -> Comparison:
    """From two models' scores on the same prompts, in the same order, with NaN for no score."""
    gaps = [gap for a, b in zip(first, second, strict=False) if math.isfinite(gap := a - b)]
    count = len(gaps)
    if not count or 2 * count < max(len(first), len(second)):
        return Comparison(math.nan, math.nan, count)
    mean = fmean(gaps)
    spread = math.hypot(*(gap - mean for gap in gaps))
    return Comparison(mean, spread / math.sqrt(count * max(count - 1, 1)), count)
