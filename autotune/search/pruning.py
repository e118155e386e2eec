"""Ends the trials that have fallen behind, by ASHA's rule or the median's.

Trials are compared on the validation score of their current policy, at the same share of their
run. One that is unhealthy or over the KL budget ranks below all others, and sets no cut-off.
"""

import math
from dataclasses import dataclass

import numpy as np

from autotune.config.search_settings import SearchSettings
from autotune.search.jobs import step_at
from autotune.store.study_records import over_budget
from trainer.signals import Signals

_FEWEST_FOR_A_MEDIAN = 3


@dataclass(frozen=True)
class Validation:
    """One validation of a policy."""

    step: int
    score: float
    problem: str | None = None
    """Why the score does not count."""

    @classmethod
    def of(cls, signals: Signals, kl_budget: float | None) -> "Validation | None":
        if signals.score is None:
            return None
        problem = over_budget(signals.kl, kl_budget)
        if signals.healthy is False or not math.isfinite(signals.score):
            problem = "its policy was not healthy"
        return cls(signals.step, signals.score, problem)


class Pruner:
    def __init__(self, settings: SearchSettings) -> None:
        self._settings = settings
        self._rungs: dict[float, dict[int, Validation]] = {share: {} for share in _shares(settings)}
        self._disqualified: set[int] = set()

    def observe(self, number: int, check: Validation, total_steps: int) -> str | None:
        """Record a trial's validation. Returns the reason to prune it, if there is one."""
        reached = [
            rung
            for share, rung in self._rungs.items()
            if step_at(share, total_steps) <= check.step < total_steps
            and (number not in rung or rung[number].step == check.step)
        ]
        for rung in reached:
            rung[number] = check
        if check.problem:
            self._disqualified.add(number)
        else:
            self._disqualified.discard(number)
        reason = self._judge(number, check, reached[-1]) if reached else None
        return reason and f"at step {check.step}, {reason}"

    def disqualify(self, number: int) -> None:
        """A run that ended hacked may have been on its way there when it led the others."""
        self._disqualified.add(number)

    def _judge(self, number: int, check: Validation, rung: dict[int, Validation]) -> str | None:
        others = [
            other.score
            for who, other in rung.items()
            if who != number and who not in self._disqualified and not other.problem
        ]
        if not others:
            return None
        if check.problem:
            return check.problem
        cutoff = self._cutoff(check.score, others)
        if cutoff is None or check.score >= cutoff:
            return None
        return f"its score of {check.score:.3g} was below the cut-off of {cutoff:.3g}"

    def _cutoff(self, score: float, others: list[float]) -> float | None:
        if self._settings.pareto:
            return None  # a low score may still be the best at its KL
        if self._settings.scheduler == "median":
            return float(np.median(others)) if len(others) >= _FEWEST_FOR_A_MEDIAN else None
        scores = sorted([score, *others], reverse=True)
        return scores[math.ceil(len(scores) / self._settings.pruning.reduction) - 1]


def _shares(settings: SearchSettings) -> list[float]:
    """The shares of a run at which it can be pruned."""
    if settings.scheduler not in ("asha", "median"):
        return []
    first, shares = settings.pruning.first_check, []
    share = first
    while share < 1 - 1e-9:
        shares.append(share)
        share = (
            share * settings.pruning.reduction if settings.scheduler == "asha" else share + first
        )
    return shares
