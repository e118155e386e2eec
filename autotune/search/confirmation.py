"""Runs the leading trials and the baselines again on fresh seeds, and compares them."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from autotune.config.loading import with_values
from autotune.judge.compare import Estimate, mean_and_error
from autotune.judge.ranking import Contender, contest_all, is_kept, leaders, ranked
from autotune.run.steering import in_force
from autotune.search.jobs import Job
from autotune.search.study import Study
from autotune.store.study_records import Comparison, Confirmation, Rerun, TrialRecord, is_feasible

_FIRST_FRESH_SEED = 1000

Scores = Sequence[float | None]
"""One for each seed; `None` where the run does not count."""


class Candidate(NamedTuple):
    trial: TrialRecord
    rerun: Rerun
    contender: Contender
    tests: Scores
    """The objective on the test prompts."""


def confirm(study: Study) -> list[Job]:
    """The runs that are still missing. With none, the confirmation has been written."""
    if not ranked(study.trials):
        return []
    baselines = [trial for trial in study.current if trial.baseline and trial.state != "failed"]
    trials = leaders(study.trials)[: study.plan.settings.confirmation.top] + baselines
    jobs = [job for trial in trials for job in _jobs(study, trial)]
    if missing := [job for job in jobs if job.folder.final_result() is None]:
        return missing
    candidates = [_candidate(study, trial) for trial in trials]
    winner, comparisons = choose(candidates)
    ties = [c.trial.number for c in candidates if winner and c is not winner and _tie(winner, c)]
    reruns = [
        c.rerun.model_copy(update={"comparison": comparisons.get(c.trial.number)})
        for c in candidates
    ]
    if winner and _can_run_unaided(study, winner.trial):
        jobs += _jobs(study, winner.trial, settled=True)
        if missing := [job for job in jobs if job.folder.final_result() is None]:
            return missing
        reruns.append(_candidate(study, winner.trial, settled=True).rerun)
    steps = max(result.steps for job in jobs if (result := job.folder.final_result()))
    number = winner.trial.number if winner else None
    study.folder.write_confirmation(
        Confirmation(reruns=reruns, winner=number, tied_with=ties, steps=steps)
    )
    study.write_best()
    return []


def choose(candidates: Sequence[Candidate]) -> tuple[Candidate | None, dict[int, Comparison]]:
    """The most reliable, then the best on validation prompts, so that test scores choose nothing.

    Equal scores go to one that needed no help.
    """
    fewest = min(candidate.rerun.failure_rate for candidate in candidates)
    reliable = [c for c in candidates if c.rerun.failure_rate == fewest < 1]
    comparisons = contest_all([candidate.contender for candidate in reliable])

    def place(c: Candidate) -> tuple[float, ...]:
        kept = is_kept(c.trial, comparisons.get(c.trial.number))
        return not kept, -c.contender.estimate.value, c.trial.interventions > 0

    return min(reliable, key=place, default=None), comparisons


def beats(first: Scores, second: Scores) -> bool:
    """A one-sided t-test at 95%, paired by seed, because a seed also orders the data."""
    pairs = zip(first, second, strict=True)
    gaps = [a - b for a, b in pairs if a is not None and b is not None]
    return len(gaps) > 1 and statistics.fmean(gaps) > _margin(gaps, 0.95)


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval of the mean."""
    if len(values) < 2:
        return None
    mean, margin = statistics.fmean(values), _margin(values, 0.975)
    return mean - margin, mean + margin


def _margin(values: Sequence[float], quantile: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, quantile)) * mean_and_error(values)[1]


def _tie(winner: Candidate, other: Candidate) -> bool:
    return other.rerun.failures <= winner.rerun.failures and not beats(winner.tests, other.tests)


def _can_run_unaided(study: Study, trial: TrialRecord) -> bool:
    has_rate = "actor.lr" in trial.settled or study.plan.config_of(trial).actor.lr != "auto"
    return bool(trial.settled) and has_rate


def _jobs(study: Study, trial: TrialRecord, *, settled: bool = False) -> list[Job]:
    settings, config = study.plan.settings, study.plan.config_of(trial)
    values: dict[str, object] = {}
    name = f"{trial.number:03d}"
    if settled:
        # As a trainer without the autopilot would run them.
        moved = in_force(config, study.folder.run(trial.number), trial)
        values |= {**moved, "watchdog.mode": "observe", "changes": []}
        name += "-settled"
    if settings.confirmation.steps:
        values["steps"] = settings.confirmation.steps
        name += f"-steps{settings.confirmation.steps}"
    values["checkpoint.save_model"] = False
    first = study.plan.space.base.seed + _FIRST_FRESH_SEED
    return [
        Job(with_values(config, values | {"seed": seed}), study.folder.rerun(f"{name}-seed{seed}"))
        for seed in range(first, first + settings.confirmation.seeds)
    ]


def _candidate(study: Study, trial: TrialRecord, *, settled: bool = False) -> Candidate:
    objective, jobs = study.plan.objective, _jobs(study, trial, settled=settled)
    # An outside trainer reports one score, which then has to serve for the test as well.
    outside = bool(jobs[0].config.command)
    results, estimates, scores, tests = [], [], [], []
    for job in jobs:
        result, estimate = job.folder.final_result(), None
        if result and is_feasible(result, study.plan.settings.kl_budget):
            estimate = objective.returned(job.folder, result)
        score = test = None
        if result and estimate:
            results.append(result)
            score = result.score if outside else result.test_score
            test = estimate.value if outside else objective.tested(job.folder, result)
        estimates.append(estimate)
        scores.append(score)
        tests.append(test)
    overall = Estimate.over_seeds(estimates) if results else Estimate(math.nan)
    rerun = Rerun(
        number=trial.number,
        settled=settled,
        seeds=[job.config.seed for job in jobs],
        test_scores=scores,
        mean=_mean(scores),
        interval=interval([score for score in scores if score is not None]),
        failure_rate=estimates.count(None) / len(jobs),
        without_gain=sum(result.why_not_learned is not None for result in results),
        score=overall.value if results else None,
        objective_mean=None if objective.name == "score" else _mean(tests),
        kl=_mean([result.kl for result in results]),
        equal_length_gain=_mean([result.equal_length_gain for result in results]),
    )
    gains = [r.learned if r.beats_start is None else r.beats_start for r in results]
    learned = 2 * gains.count(True) > len(gains) if {*gains} - {None} else None
    return Candidate(trial, rerun, Contender(trial.number, overall, learned, rerun.kl), tests)


def _mean(values: Scores) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
