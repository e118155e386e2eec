"""Why a trial was pruned, lost or won, with the figures that decided."""

from collections import Counter

from autotune.report import text
from autotune.report.overview import Overview, outcome
from autotune.store.study_records import Rerun, TrialRecord

_GAPS = {
    "score": "beyond {}",
    "noise": "within {}, so the higher score wins unless the other trial is yours",
    "learned": "within {}, but only the higher one learned anything",
    "drift": "within {}, and among such trials the lowest KL won",
}


def why(overview: Overview, trial: TrialRecord) -> str:
    if overview.manifest is None or trial.state == "running":
        return ""
    objective, best = overview.manifest.objective, overview.best
    measure = "validation score" if objective == "score" else objective
    reason = text.sentence(trial.reason or "no reason was recorded")
    if trial.superseded:
        return "Not ranked: it was scored before a change of data, model or code."
    if trial.state == "pruned" and (seen := trial.comparison) and seen.step is not None:
        leader = f" The best is trial {best.number}." if best else ""
        return f"Pruned at step {seen.step}: {_compared(trial, trial, measure)}{leader}"
    if trial.state != "complete":
        return f"{trial.state.capitalize()} after {text.count(trial.steps, 'step')}: {reason}"
    if not trial.feasible:
        return f"It cannot win, whatever its score: {reason}"
    verdict = "Won" if trial == best else f"Lost to trial {best.number}" if best else "Lost"
    said = f"{verdict}{'' if overview.finished else ' so far'}: {_ranked(overview, trial, measure)}"
    if trial == best and (barred := _barred_above(overview, trial)):
        said += f" Some trials scored higher but cannot win: {barred}."
    return said + f" It stopped early: {reason}" * bool(trial.reason)


def _ranked(overview: Overview, trial: TrialRecord, measure: str) -> str:
    """Where a confirmation reran the trial, that decided."""
    best, confirmation = overview.best or trial, overview.confirmation
    fresh = {r.number: r for r in confirmation.reruns if not r.settled} if confirmation else {}
    if (own := fresh.get(trial.number)) is None:
        if fresh:
            trial = trial.model_copy(update={"comparison": None})
        return _compared(trial, best, measure) + " It was not rerun on fresh seeds." * bool(fresh)
    if own.failure_rate > min(rerun.failure_rate for rerun in fresh.values()) or not overview.best:
        failed = f"{own.failures} of its {text.count(len(own.seeds), 'fresh seed')} failed"
        return f"{failed}, and the most reliable candidates come first."
    if own.score is None:  # The first release chose by the test score.
        return f"on fresh seeds, its mean test score was {text.figure(own.mean)}."
    return f"on fresh seeds, {_compared(own, fresh[best.number], measure)}"


def _compared(own: TrialRecord | Rerun, best: TrialRecord | Rerun, measure: str) -> str:
    """A loser is set against the winner, though its record compares it with the top scorer."""
    score, theirs = (one.score if isinstance(one, Rerun) else one.merit for one in (own, best))
    seen, rival = own.comparison, best.number
    if seen and own.number == best.number:
        score, rival, theirs = seen.score, seen.rival, seen.rival_score
    against = f", against trial {rival}'s {text.figure(theirs)}" * (rival != own.number)
    said = f"its {measure} was {text.figure(score)}{against}."
    if seen is None:
        return said
    said += " The gap" if rival == seen.rival else " Its gap to the highest other score"
    noise = f"noise (standard error {text.figure(seen.error)})"
    return f"{said} is {_GAPS[seen.decided_by].format(noise)}."


def _barred_above(overview: Overview, best: TrialRecord) -> str:
    above = (t for t in overview.ended if t.merit is not None and t.merit > (best.merit or 0.0))
    barred = Counter(outcome(trial) for trial in above if outcome(trial) != "healthy")
    return text.listed([f"{times} {name}" for name, times in barred.most_common()])
