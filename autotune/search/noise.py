"""Whether two measured policies differ by more than the luck of the prompts and the sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from autotune.judge import compare as judge
from autotune.store.study_records import Comparison

CLEAR_ERRORS = 1.645
"""A gap of this many standard errors is beyond noise, one-sided at 95%."""


@dataclass(frozen=True)
class Estimate:
    """A policy's objective on held-out prompts."""

    value: float
    error: float = 0.0
    by_prompt: Sequence[float] = ()
    by_seed: Sequence[float | None] = ()
    """Where it is the mean of several runs; `None` for a seed that does not count."""

    @classmethod
    def over_seeds(cls, runs: Sequence["Estimate | None"]) -> "Estimate":
        known = [run for run in runs if run]
        alike = len({len(run.by_prompt) for run in known}) == 1
        prompts = zip(*(run.by_prompt for run in known), strict=True) if alike else ()
        return cls(
            fmean(run.value for run in known),
            math.hypot(*(run.error for run in known)) / len(known),
            tuple(map(fmean, prompts)),
            tuple(run.value if run else None for run in runs),
        )


@dataclass(frozen=True)
class Contender:
    number: int
    estimate: Estimate
    kl: float | None = None
    learned: bool | None = None


def compare(own: Contender, rival: Contender, step: int | None = None) -> Comparison:
    """Pairing takes out the prompts' difficulty, which is most of a score's own error."""
    first, second = own.estimate, rival.estimate
    paired = len(first.by_prompt) == len(second.by_prompt) > 1
    found = judge.Comparison(first.value - second.value, math.hypot(first.error, second.error))
    if paired:
        found = replace(judge.compare(first.by_prompt, second.by_prompt), gap=found.gap)
    seeds = [pair for pair in zip(first.by_seed, second.by_seed, strict=False) if None not in pair]
    if seeds and (error := judge.compare(*zip(*seeds, strict=True)).error) > found.error:
        found = judge.Comparison(found.gap, error)
    comparison = Comparison(
        rival=rival.number,
        step=step,
        score=first.value,
        rival_score=second.value,
        error=found.error,
        paired=paired,
        kl=own.kl,
        rival_kl=rival.kl,
    )
    if found.outcome(CLEAR_ERRORS) != "same":
        return comparison
    # A model that never moved has the least drift of all, which is no merit.
    idle = own.learned is False and rival.learned and first.value <= second.value
    return comparison.model_copy(update={"decided_by": "learned" if idle else "drift"})


def compare_all(contenders: Sequence[Contender]) -> dict[int, Comparison]:
    """Each against the top scorer, and that one against the best that ties with it, or the next."""
    if len(contenders) < 2:
        return {}
    top, *others = sorted(contenders, key=lambda each: (-each.estimate.value, each.number))
    found = {other.number: compare(other, top) for other in others}
    rival = next((other for other in others if found[other.number].tied), others[0])
    decided_by = found[rival.number].decided_by
    return found | {top.number: compare(top, rival).model_copy(update={"decided_by": decided_by})}
