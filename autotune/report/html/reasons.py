"""Why a trial was pruned, lost or won, with the figures that decided."""

from collections import Counter

from autotune.report import text
from autotune.report.overview import Overview, outcome
from autotune.store.study_records import Comparison, TrialRecord


def why(overview: Overview, trial: TrialRecord) -> str:
    if overview.manifest is None or trial.state == "running":
        return ""
    objective = overview.manifest.objective
    measure = "validation score" if objective == "score" else objective
    reason = text.sentence(trial.reason or "no reason was recorded")
    if trial.superseded:
        return "Not ranked: it was scored before a change of data, model or code."
    if trial.state == "pruned" and (seen := trial.comparison) and seen.step is not None:
        return f"Pruned at step {seen.step}: {_compared(seen, measure)}"
    if trial.state != "complete":
        return f"{trial.state.capitalize()} after {text.count(trial.steps, 'step')}: {reason}"
    if not trial.feasible:
        return f"It cannot win, whatever its score: {reason}"
    won = trial == overview.best
    said = [_on_fresh_seeds(overview, trial, measure) or _ranked(overview, trial, measure)]
    said = [f"{'Won' if won else 'Lost'}: {said[0]}"]
    if won and (barred := _barred_above(overview, trial)):
        said.append(f"Some trials scored higher but cannot win: {barred}.")
    return " ".join(said + [f"It stopped early: {reason}"] * bool(trial.reason))


def _compared(seen: Comparison, measure: str) -> str:
    scores = (
        f"its {measure} was {text.figure(seen.score)}, "
        f"against trial {seen.rival}'s {text.figure(seen.rival_score)}."
    )
    error = f"a standard error of {text.figure(seen.error)}{', by prompt' * seen.paired}"
    if seen.decided_by == "score":
        return f"{scores} The gap is beyond noise ({error})."
    if seen.decided_by == "learned":
        return f"{scores} That is within noise ({error}), but only the higher one learned anything."
    return (
        f"{scores} That is within noise ({error}), and among such trials the least drift wins. "
        f"Its KL is {text.figure(seen.kl)}, and trial {seen.rival}'s {text.figure(seen.rival_kl)}."
    )


def _ranked(overview: Overview, trial: TrialRecord, measure: str) -> str:
    best, seen = overview.best, trial.comparison
    if seen and seen.tied and best and best.number not in (trial.number, seen.rival):
        return f"{_compared(seen, measure)} The winner's is {text.figure(best.kl)}."
    if seen:
        return _compared(seen, measure)
    own = f"its {measure} was {text.figure(trial.merit)}"
    if trial == best:
        return f"{own}, and no trial that can win scored higher."
    return f"{own}, against trial {best.number}'s {text.figure(best.merit)}." if best else f"{own}."


def _on_fresh_seeds(overview: Overview, trial: TrialRecord, measure: str) -> str | None:
    """Where a confirmation reran the trial, that decided."""
    reruns = overview.confirmation.reruns if overview.confirmation else []
    fresh = {rerun.number: rerun for rerun in reruns if not rerun.settled}
    if (own := fresh.get(trial.number)) is None:
        return None
    if own.comparison:
        return f"on fresh seeds, {_compared(own.comparison, measure)}"
    failed = f"{own.failure_rate:.0%} of its {text.count(len(own.seeds), 'fresh seed')} failed"
    if own.failure_rate > min(rerun.failure_rate for rerun in fresh.values()) or not overview.best:
        return f"{failed}, and the most reliable candidates come first."
    return (
        f"the reruns decided, by reliability and then by {measure}: {failed}, "
        f"and its mean test score on them was {text.figure(own.mean)}."
    )


def _barred_above(overview: Overview, best: TrialRecord) -> str:
    above = (t for t in overview.ended if t.merit is not None and t.merit > (best.merit or 0.0))
    barred = Counter(outcome(trial) for trial in above if outcome(trial) != "healthy")
    return text.listed([f"{times} {name}" for name, times in barred.most_common()])
