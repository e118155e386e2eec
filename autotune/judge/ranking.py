"""Which trial is the answer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autotune.judge.compare import Estimate
from autotune.store.ranges import Range, is_number
from autotune.store.study_records import Comparison, Confirmation, Manifest, TrialRecord

YOURS = "yours"
_EDGE = 0.05
_CLEAR_ERRORS = 1.645
"""Between trials, a gap of this many standard errors is beyond noise, one-sided at 95%."""


class Contender(NamedTuple):
    number: int
    estimate: Estimate
    learned: bool | None = None
    kl: float | None = None


def contest(own: Contender, rival: Contender, step: int | None = None) -> Comparison:
    found = own.estimate.versus(rival.estimate)
    idle = own.learned is False and rival.learned and found.gap <= 0
    clear = found.outcome(_CLEAR_ERRORS) != "same"
    return Comparison(
        rival=rival.number,
        step=step,
        score=own.estimate.value,
        rival_score=rival.estimate.value,
        error=found.error,
        paired=own.estimate.pairs_with(rival.estimate),
        kl=own.kl,
        rival_kl=rival.kl,
        decided_by="score" if clear else "learned" if idle else "noise",
    )


def contest_all(contenders: Sequence[Contender]) -> dict[int, Comparison]:
    """Each against the top scorer, and that one against the best that ties with it, or the next."""
    if len(contenders) < 2:
        return {}
    top, *others = sorted(contenders, key=lambda each: (-each.estimate.value, each.number))
    found = {other.number: contest(other, top) for other in others}
    rival = next((other for other in others if found[other.number].tied), others[0])
    decided_by = found[rival.number].decided_by
    return found | {top.number: contest(top, rival).model_copy(update={"decided_by": decided_by})}


def is_kept(trial: TrialRecord, comparison: Comparison | None) -> bool:
    """`yours` wins unless another clearly beats it."""
    return trial.baseline == YOURS and comparison is not None and comparison.tied


def ranked(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The trials that can win, best first.

    Equal scores go to the trial that needed the least help. A model with one answer for every
    prompt cannot win beside one that has learned to answer.
    """

    def place(t: TrialRecord) -> tuple[float, ...]:
        kept = is_kept(t, t.comparison)
        by_drift = t.comparison is not None and t.comparison.decided_by == "drift"
        drift = abs(t.kl) if by_drift and t.kl is not None else math.inf
        return drift, not kept, -(t.merit or 0.0), t.interventions, t.baseline != YOURS, t.number

    able = [t for t in trials if t.state == "complete" and t.feasible and t.merit is not None]
    if any(t.gained and not t.one_answer for t in able):
        able = [t for t in able if not t.one_answer]
    return sorted(able, key=place)


def leaders(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    return [trial for trial in ranked(trials) if not trial.baseline]


def best_trial(
    trials: Sequence[TrialRecord], confirmation: Confirmation | None = None
) -> TrialRecord | None:
    """The confirmed winner if there was a confirmation, else the first in rank."""
    if confirmation is not None:
        return next((trial for trial in trials if trial.number == confirmation.winner), None)
    return next(iter(ranked(trials)), None)


def pareto_front(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The trials that no other beats on both score and KL, from the lowest KL up."""
    front: list[TrialRecord] = []
    measured = [trial for trial in ranked(trials) if trial.kl is not None]
    for trial in sorted(measured, key=lambda trial: (trial.kl or 0.0, -(trial.merit or 0.0))):
        if not front or (trial.merit or 0.0) > (front[-1].merit or 0.0):
            front.append(trial)
    return front


def edges(manifest: Manifest, best: TrialRecord) -> dict[str, str]:
    """The ranges at whose `lower` or `upper` end the winner sits: better values may lie beyond.

    A value that the watchdog moved is not the one that won, and so says nothing of its range.
    """
    sampled = {} if best.baseline else manifest.parameters
    return {
        key: edge
        for key, bounds in sampled.items()
        if key not in best.settled
        and is_number(value := best.params.get(key))
        and (edge := _edge(bounds, value))
    }


def _edge(bounds: Range, value: float) -> str | None:
    # Of two values, each is at an edge.
    if (place := bounds.place(value)) is None or not bounds.is_ordered or bounds.levels in (1, 2):
        return None
    if (place <= _EDGE or value == bounds.at(0)) and bounds.low != 0:
        return "lower"
    return "upper" if place >= 1 - _EDGE or value == bounds.at(1) else None
