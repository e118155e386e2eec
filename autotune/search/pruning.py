"""Ends the trials that have clearly fallen behind, by ASHA's rule or the median's.

Trials are compared on their current policy's validation, at the same share of their run. One that
is unhealthy or over the KL budget ranks below all others, and sets no cut-off.
"""

import math
from dataclasses import dataclass

from autotune.config.search_settings import SearchSettings
from autotune.judge.compare import Estimate
from autotune.judge.ranking import Contender, contest
from autotune.search.jobs import step_at
from autotune.search.objective import Objective
from autotune.store.run_folder import RunFolder
from autotune.store.study_records import Comparison, over_budget
from trainer.signals import Signals

_FEWEST_FOR_A_MEDIAN = 3


@dataclass(frozen=True)
class Validation:
    """One validation of a policy."""

    step: int
    estimate: Estimate
    problem: str | None = None
    """Why the score does not count."""

    @property
    def score(self) -> float:
        return self.estimate.value

    @classmethod
    def of(cls, run: RunFolder, signals: Signals, settings: SearchSettings) -> "Validation | None":
        if signals.score is None:
            return None
        estimate = Objective(settings.objective).during(run, signals)
        problem = over_budget(signals.kl, settings.kl_budget)
        if signals.healthy is False:
            problem = "its policy was not healthy"
        elif estimate is None and not problem:
            return None  # It could not be measured, so the next validation stands in for it.
        return cls(signals.step, estimate or Estimate(math.nan), problem)


@dataclass(frozen=True)
class Pruning:
    reason: str
    comparison: Comparison | None = None
    """With the trial at the cut-off, if the score decided."""


class Pruner:
    def __init__(self, settings: SearchSettings) -> None:
        self._settings = settings
        self._rungs: dict[float, dict[int, Validation]] = {share: {} for share in _shares(settings)}
        self._disqualified: set[int] = set()

    def observe(self, number: int, validation: Validation, total_steps: int) -> Pruning | None:
        """Record a trial's validation, and say if the trial is to be pruned."""
        reached = [
            rung
            for share, rung in self._rungs.items()
            if step_at(share, total_steps) <= validation.step < total_steps
            and (number not in rung or rung[number].step == validation.step)
        ]
        for rung in reached:
            rung[number] = validation
        if validation.problem:
            self._disqualified.add(number)
        else:
            self._disqualified.discard(number)
        return self._judge(number, reached[-1]) if reached else None

    def disqualify(self, number: int) -> None:
        """A run that ended hacked may have been on its way there when it led the others."""
        self._disqualified.add(number)

    def _judge(self, number: int, rung: dict[int, Validation]) -> Pruning | None:
        own = rung[number]
        others = [
            Contender(who, other.estimate)
            for who, other in rung.items()
            if who != number and who not in self._disqualified and not other.problem
        ]
        if not others:
            return None
        if own.problem:
            return Pruning(f"at step {own.step}, {own.problem}")
        cutoff = self._cutoff(sorted(others, key=lambda other: -other.estimate.value))
        if cutoff is None or own.score >= cutoff.estimate.value:
            return None
        comparison = contest(Contender(number, own.estimate), cutoff, own.step)
        if comparison.tied:
            return None
        reason = (
            f"at step {own.step}, its {self._settings.objective} of {own.score:.3g} was below the "
            f"cut-off of {comparison.rival_score:.3g} (trial {cutoff.number}), with a standard "
            f"error of {comparison.error:.2g} in the difference"
        )
        return Pruning(reason, comparison)

    def _cutoff(self, best_first: list[Contender]) -> Contender | None:
        """The last of the others that a trial must keep up with."""
        settings, others = self._settings, len(best_first)
        if settings.pareto:
            return None  # a low score may still be the best at its KL
        if settings.scheduler == "median":
            return best_first[others // 2] if others >= _FEWEST_FOR_A_MEDIAN else None
        kept = math.ceil((others + 1) / settings.pruning.reduction)
        return best_first[kept - 1] if kept <= others else None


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
