"""Which trial is the answer, and what to say about it."""

import math
from collections.abc import Sequence

from autotune.store.study_records import Confirmation, Manifest, Range, TrialRecord, is_number
from autotune.watchdog.config import smaller_steps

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


def handicap(manifest: Manifest, baseline: TrialRecord, best: TrialRecord) -> str | None:
    """Why beating this baseline shows little, as a clause; `None` for a fair contest."""
    rate, searched = baseline.params.get("actor.lr"), manifest.parameters.get("actor.lr")
    # The user's own rate is what they would have had, however low.
    if baseline.baseline != YOURS and not baseline.learned:
        rates = (searched.choices or [searched.low]) if searched else []
        if is_number(rate) and rate < min(filter(is_number, rates), default=0):
            return f"it ran at a learning rate of {rate:.3g}, below the searched range"
        if baseline.why_not_learned == "rate_too_low":
            return "its learning rate was too low to learn"
    if {"steps", "epochs"} & manifest.parameters.keys() and baseline.steps < best.steps:
        return f"it ran for {baseline.steps} steps, against {best.steps}"
    return None


def edge_notes(manifest: Manifest, best: TrialRecord) -> list[str]:
    """A sentence for each range at whose edge the winner sits: better values may lie beyond."""
    if best.baseline is not None:
        return []
    return [
        f"{key}={value:.3g} is at the {edge} edge of its range; a wider range may do better."
        for key, bounds in manifest.parameters.items()
        if isinstance(value := best.params.get(key), int | float) and (edge := _edge(bounds, value))
    ]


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


def why_no_winner(manifest: Manifest, trials: Sequence[TrialRecord]) -> str:
    """What went wrong in a study that has no best trial, and what to change."""
    ended = [trial for trial in trials if trial.state != "running" and not trial.superseded]
    if not ended:
        return "No trial has finished yet."
    if all(trial.state == "failed" for trial in ended):
        then = "start a new study" if any(t.steps for t in ended) else "run the sweep again"
        return f"Every trial failed. Fix the cause, and {then}. The first: {ended[0].reason}"
    slower = smaller_steps(any("actor.lr_schedule" in trial.settled for trial in ended))
    if ranked(trials):
        return (
            "No candidate stayed healthy and within the KL budget on fresh seeds. "
            f"Raise kl.coef, or {slower}."
        )
    over = [t.kl for t in ended if t.healthy and not t.feasible and t.kl is not None]
    if over and manifest.kl_budget is not None:
        return (
            f"No healthy trial stayed within kl_budget={manifest.kl_budget:g}; the lowest KL was "
            f"{min(over):.3g}. Raise kl_budget or kl.coef, take fewer steps, or {slower}."
        )
    if any(trial.healthy for trial in ended):
        return "No healthy trial ran to its end with a score. Allow more trials or more budget."
    rates = [rate for t in ended if isinstance(rate := t.params.get("actor.lr"), float)]
    slower = f"search actor.lr below {min(rates):.2g}" if rates else slower
    return f"No trial ended healthy. Raise kl.coef, set watchdog.mode=auto, or {slower}."
