"""Runs the leading trials and the baselines again on fresh seeds, and compares them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.config.loading import with_values
from autotune.judge.ranking import YOURS, leaders, ranked
from autotune.run.steering import in_force
from autotune.search.jobs import Job
from autotune.search.noise import Contender, Estimate, compare_all
from autotune.search.study import Study
from autotune.store.run_records import RunResult
from autotune.store.study_records import Comparison, Confirmation, Rerun, TrialRecord, is_feasible

_FIRST_FRESH_SEED = 1000

Scores = Sequence[float | None]
"""One for each seed; `None` where the run does not count."""


@dataclass(frozen=True)
class Measured:
    """A rerun that counts: it ended healthy and within the KL budget."""

    result: RunResult
    validation: Estimate
    test: float | None = None
    """The objective on the test prompts."""


@dataclass(frozen=True)
class Candidate:
    trial: TrialRecord
    settled: bool
    jobs: list[Job]
    runs: list[Measured | None]

    @property
    def results(self) -> list[RunResult]:
        return [run.result for run in self.runs if run]

    @property
    def failures(self) -> int:
        return self.runs.count(None)

    @property
    def tests(self) -> Scores:
        return [run.test if run else None for run in self.runs]

    @cached_property
    def contender(self) -> Contender:
        learned = [r.learned if r.beats_start is None else r.beats_start for r in self.results]
        return Contender(
            self.trial.number,
            Estimate.over_seeds([run.validation if run else None for run in self.runs]),
            _mean([result.kl for result in self.results]),
            2 * learned.count(True) > len(learned) if {*learned} - {None} else None,
        )


def confirm(study: Study) -> list[Job]:
    """The runs that are still missing. With none, the confirmation has been written."""
    if not ranked(study.trials):
        return []
    baselines = [trial for trial in study.current if trial.baseline and trial.state != "failed"]
    top = leaders(study.trials)[: study.plan.settings.confirmation.top]
    candidates = [_candidate(study, trial) for trial in top + baselines]
    if missing := _missing(candidates):
        return missing
    winner, comparisons = choose(candidates)
    ties = [c.trial.number for c in candidates if winner and c is not winner and _tie(winner, c)]
    if winner and _can_run_unaided(study, winner.trial):
        candidates.append(_candidate(study, winner.trial, settled=True))
        if missing := _missing(candidates):
            return missing
    lengths = [result.steps for c in candidates for result in c.results]
    study.folder.write_confirmation(
        Confirmation(
            reruns=[_summary(study, c, comparisons) for c in candidates],
            winner=winner.trial.number if winner else None,
            tied_with=ties,
            steps=max(lengths, default=candidates[0].jobs[0].config.steps),
        )
    )
    study.write_best()
    return []


def choose(candidates: Sequence[Candidate]) -> tuple[Candidate | None, dict[int, Comparison]]:
    """The most reliable, then the best on validation prompts, so that test scores choose nothing.

    Of those within noise of the best, the one that drifted least wins; at equal drift the user's
    own config, or else one that needed no help.
    """
    alive = [candidate for candidate in candidates if candidate.results]
    if not alive:
        return None, {}
    fewest = min(candidate.failures for candidate in alive)
    reliable = [candidate for candidate in alive if candidate.failures == fewest]
    comparisons = compare_all([candidate.contender for candidate in reliable])

    def place(c: Candidate) -> tuple[float, ...]:
        comparison, kl = comparisons.get(c.trial.number), c.contender.kl
        score = c.contender.estimate.value
        if comparison is None or not comparison.tied:
            return 1, -score
        drift = math.inf if kl is None else abs(kl)
        return 0, drift, c.trial.baseline != YOURS, c.trial.interventions > 0, -score

    return min(reliable, key=place), comparisons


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

    error = statistics.stdev(values) / math.sqrt(len(values))
    return float(stdtrit(len(values) - 1, quantile)) * error


def _tie(winner: Candidate, other: Candidate) -> bool:
    return other.failures <= winner.failures and not beats(winner.tests, other.tests)


def _can_run_unaided(study: Study, trial: TrialRecord) -> bool:
    has_rate = "actor.lr" in trial.settled or study.plan.config_of(trial).actor.lr != "auto"
    return bool(trial.settled) and has_rate


def _candidate(study: Study, trial: TrialRecord, *, settled: bool = False) -> Candidate:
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
    jobs = [
        Job(with_values(config, values | {"seed": seed}), study.folder.rerun(f"{name}-seed{seed}"))
        for seed in range(first, first + settings.confirmation.seeds)
    ]
    return Candidate(trial, settled, jobs, [_measured(study, job) for job in jobs])


def _measured(study: Study, job: Job) -> Measured | None:
    objective, result = study.plan.objective, job.folder.final_result()
    if not result or not is_feasible(result, study.plan.settings.kl_budget):
        return None
    if (validation := objective.returned(job.folder, result)) is None:
        return None
    # An outside trainer reports one score, which then has to serve for both.
    test = validation.value if job.config.command else objective.tested(job.folder, result)
    return Measured(result, validation, test)


def _missing(candidates: Sequence[Candidate]) -> list[Job]:
    return [job for c in candidates for job in c.jobs if job.folder.final_result() is None]


def _summary(study: Study, candidate: Candidate, comparisons: dict[int, Comparison]) -> Rerun:
    score = "score" if candidate.jobs[0].config.command else "test_score"
    scores = [getattr(run.result, score) if run else None for run in candidate.runs]
    contender = candidate.contender if candidate.results else None
    return Rerun(
        number=candidate.trial.number,
        settled=candidate.settled,
        seeds=[job.config.seed for job in candidate.jobs],
        test_scores=scores,
        mean=_mean(scores),
        interval=interval([score for score in scores if score is not None]),
        failure_rate=candidate.failures / len(candidate.runs),
        without_gain=sum(result.why_not_learned is not None for result in candidate.results),
        score=contender.estimate.value if contender else None,
        objective_mean=None if study.plan.objective.name == "score" else _mean(candidate.tests),
        kl=contender.kl if contender else None,
        comparison=None if candidate.settled else comparisons.get(candidate.trial.number),
        equal_length_gain=_mean([result.equal_length_gain for result in candidate.results]),
    )


def _mean(values: Scores) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
