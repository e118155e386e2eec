"""Runs the leading trials and the baselines again on fresh seeds, and compares them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.config.loading import with_values
from autotune.search.jobs import Job
from autotune.search.study import Study
from autotune.store.ranking import YOURS, ranked
from autotune.store.run_records import RunResult
from autotune.store.study_records import Confirmation, Rerun, TrialRecord, is_feasible

_FIRST_FRESH_SEED = 1000

Scores = Sequence[float | None]
"""One for each seed; `None` where the run does not count."""


@dataclass(frozen=True)
class Candidate:
    trial: TrialRecord
    settled: bool
    jobs: list[Job]
    results: list[RunResult | None]
    """`None` where the run failed, was unhealthy or passed the KL budget."""

    @property
    def scores(self) -> Scores:
        return [result.score if result else None for result in self.results]

    @property
    def test_scores(self) -> Scores:
        """An outside trainer reports one score, which then has to serve for both."""
        if self.jobs[0].config.command:
            return self.scores
        return [result.test_score if result else None for result in self.results]

    @property
    def failures(self) -> int:
        return sum(score is None for score in self.scores)


def confirm(study: Study) -> list[Job]:
    """The runs that are still missing. With none, the confirmation has been written."""
    leaders = [trial for trial in ranked(study.trials) if trial.baseline is None]
    baselines = [trial for trial in study.trials if trial.baseline and trial.state != "failed"]
    if not ranked(study.trials):
        return []
    top = leaders[: study.plan.settings.confirmation.top]
    candidates = [_candidate(study, trial) for trial in top + baselines]
    if missing := _missing(candidates):
        return missing
    winner = choose(candidates)
    ties = [c.trial.number for c in candidates if winner and c is not winner and _tie(winner, c)]
    if winner and winner.trial.settled:
        candidates.append(_candidate(study, winner.trial, settled=True))
        if missing := _missing(candidates):
            return missing
    lengths = [result.steps for c in candidates for result in c.results if result]
    study.folder.write_confirmation(
        Confirmation(
            reruns=list(map(_summary, candidates)),
            winner=winner.trial.number if winner else None,
            tied_with=ties,
            steps=max(lengths, default=candidates[0].jobs[0].config.steps),
        )
    )
    study.write_best()
    return []


def choose(candidates: Sequence[Candidate]) -> Candidate | None:
    """The most reliable, then the best on validation prompts, so that test scores choose nothing.

    Where the reruns cannot tell, the user's own config stays, or else one that needed no help.
    """
    alive = [candidate for candidate in candidates if candidate.failures < len(candidate.results)]
    if not alive:
        return None
    alive.sort(key=lambda c: (c.failures, -statistics.fmean(_known(c.scores))))
    first = alive[0]
    level = [c for c in alive if c.failures == first.failures and not beats(first.scores, c.scores)]
    # A preset's being level is reported as a tie, but is no reason to prefer it.
    level = [c for c in level if c is first or c.trial.baseline in (None, YOURS)]
    return min(level, key=lambda c: (c.trial.baseline != YOURS, c.trial.interventions > 0))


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
    return other.failures <= winner.failures and not beats(winner.test_scores, other.test_scores)


def _candidate(study: Study, trial: TrialRecord, *, settled: bool = False) -> Candidate:
    settings, config = study.plan.settings, study.plan.config_of(trial)
    values: dict[str, object] = {}
    name = f"{trial.number:03d}"
    if settled:
        # As a trainer without the autopilot would run them.
        values |= {**trial.settled, "watchdog.mode": "observe", "changes": []}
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
    results = [job.folder.final_result() for job in jobs]
    counted = [r if r and is_feasible(r, settings.kl_budget) else None for r in results]
    return Candidate(trial, settled, jobs, counted)


def _missing(candidates: Sequence[Candidate]) -> list[Job]:
    return [job for c in candidates for job in c.jobs if job.folder.final_result() is None]


def _summary(candidate: Candidate) -> Rerun:
    scores = _known(candidate.test_scores)
    gains = _known([result.equal_length_gain for result in candidate.results if result])
    return Rerun(
        number=candidate.trial.number,
        settled=candidate.settled,
        seeds=[job.config.seed for job in candidate.jobs],
        test_scores=list(candidate.test_scores),
        mean=statistics.fmean(scores) if scores else None,
        interval=interval(scores),
        failure_rate=candidate.failures / len(candidate.results),
        equal_length_gain=statistics.fmean(gains) if gains else None,
    )


def _known(scores: Scores) -> list[float]:
    return [score for score in scores if score is not None]
