"""Whether one model is better than another. Every such question is answered here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    return Comparison(*mean_and_error(gaps), count)


@dataclass(frozen=True)
class Estimate:
    """A figure on held-out prompts, in as much detail as its run has recorded."""

    value: float
    error: float = 0.0
    by_prompt: Sequence[float] = ()
    by_seed: Sequence[float] = ()
    """Where it is the mean of several runs, with NaN for a seed that does not count."""

    @classmethod
    def over_seeds(cls, runs: Sequence["Estimate | None"]) -> "Estimate":
        known = [run for run in runs if run]
        alike = len({len(run.by_prompt) for run in known}) == 1
        prompts = zip(*(run.by_prompt for run in known), strict=True) if alike else ()
        return cls(
            fmean(run.value for run in known),
            math.hypot(*(run.error for run in known)) / len(known),
            tuple(map(fmean, prompts)),
            tuple(run.value if run else math.nan for run in runs),
        )

    def pairs_with(self, other: "Estimate") -> bool:
        return len(self.by_prompt) == len(other.by_prompt) > 0

    def versus(self, other: "Estimate") -> Comparison:
        """The noise is that of the prompts or of the seeds, whichever is larger.

        Pairing takes out the prompts' difficulty, which is most of a score's own error.
        """
        found = Comparison(self.value - other.value, math.hypot(self.error, other.error))
        if self.pairs_with(other):
            found = replace(compare(self.by_prompt, other.by_prompt), gap=found.gap)
        gaps = [a - b for a, b in zip(self.by_seed, other.by_seed, strict=False)]
        error = mean_and_error([gap for gap in gaps if math.isfinite(gap)] or [0.0])[1]
        return Comparison(found.gap, error) if error > found.error else found


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    mean, count = fmean(values), len(values)
    return mean, math.hypot(*(one - mean for one in values)) / math.sqrt(count * max(count - 1, 1))
