"""Which trial is the answer."""

import math
from collections.abc import Sequence

from autotune.store.study_records import Confirmation, Manifest, Range, TrialRecord, is_number

YOURS = "yours"
_EDGE = 0.05


def ranked(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The trials that can win, best first.

    Those within noise of the top score lead, the one that drifted least first. The rest follow by
    score. Equal ones go to the trial that needed the least help. A model with one answer for
    every prompt cannot win beside one that has learned to answer.
    """

    def place(t: TrialRecord) -> tuple[float, ...]:
        tied = t.comparison is not None and t.comparison.tied
        drift = abs(t.kl) if tied and t.kl is not None else math.inf
        return not tied, drift, -(t.merit or 0.0), t.interventions, t.baseline != YOURS, t.number

    able = [t for t in trials if t.state == "complete" and t.feasible and t.merit is not None]
    if any(t.gained and not t.one_answer for t in able):
        able = [t for t in able if not t.one_answer]
    return sorted(able, key=place)


def tied(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The trials that the validation prompts cannot tell from the top scorer, the winner first."""
    return [trial for trial in ranked(trials) if trial.comparison and trial.comparison.tied]


def leaders(trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    """The sampled trials that most deserve a rerun: the first in rank, then the top scorers."""
    sampled = [trial for trial in ranked(trials) if not trial.baseline]
    return sampled[:1] + sorted(sampled[1:], key=lambda trial: -(trial.merit or 0.0))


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
    if (choices := bounds.ordered_choices) is not None:
        # Of two choices, each is at an edge.
        if len(choices) < 3 or not all(map(is_number, choices)):
            return None
        return "lower" if value == choices[0] else "upper" if value == choices[-1] else None
    if (place := bounds.place(value)) is None:
        return None
    if place <= _EDGE and bounds.low != 0:
        return "lower"
    return "upper" if place >= 1 - _EDGE else None
