"""The records in a study folder."""

import math
from typing import Literal

from pydantic import JsonValue

from autotune.store.ranges import Range
from autotune.store.run_records import FORMAT, Message, Record, RunResult, Value
from autotune.watchdog.verdict import apart

TrialState = Literal["complete", "pruned", "failed", "running"]


class Manifest(Record):
    """What a study was asked to do."""

    format: int = FORMAT
    name: str
    trials: int
    """Trials asked for, baselines included; where a budget decides, those it should allow."""
    parameters: dict[str, Range]
    objective: str = "score"
    kl_budget: float | None = None
    pareto: bool = False
    budget: float | None = None
    budget_unit: Literal["steps", "hours", "gpu-hours"] | None = None
    reruns: int = 0
    """Runs that `--confirm` is expected to add; 0 if it was not asked for."""
    command: list[str] = []
    """The arguments that repeat the sweep, with relative paths."""
    versions: dict[str, str] = {}
    space: dict[str, JsonValue] = {}
    """All that must stay the same for the study to go on."""


class Spent(Record):
    """The compute that a study has used, across restarts, confirmation included."""

    steps: int = 0
    hours: float = 0.0
    gpu_hours: float = 0.0
    run_hours: float = 0.0
    """The time of every run added up, so above `hours` where they ran side by side."""

    def of(self, unit: str) -> float:
        return {"steps": self.steps, "hours": self.hours, "gpu-hours": self.gpu_hours}[unit]


class Comparison(Record):
    """The figures that decided between a trial and its rival. The scores are of the objective."""

    rival: int
    step: int | None = None
    """Where the trial was pruned; `None` between returned models."""
    score: float
    rival_score: float
    error: float
    """The standard error of the difference."""
    paired: bool
    """Whether the error comes from comparing the two prompt by prompt."""
    kl: float | None = None
    rival_kl: float | None = None
    decided_by: Literal["score", "noise", "learned", "drift"] = "score"
    """A gap within `noise` is a tie, unless only the higher scorer `learned` anything. Release
    0.1.0 gave ties to the least `drift`."""

    @property
    def tied(self) -> bool:
        return self.decided_by in ("noise", "drift")


class TrialRecord(Record):
    number: int
    state: TrialState
    params: dict[str, Value]
    """The swept keys, as sampled, under their own names rather than aliases."""
    baseline: str | None = None
    """A preset's name, or `yours`; `None` for a trial that the sampler proposed."""
    score: float | None = None
    score_error: float | None = None
    objective: float | None = None
    """What the study ranks by, where that is not `score`."""
    comparison: Comparison | None = None
    """If pruned, with the trial at the cut-off; else with the top scorer, or the runner-up."""
    learned: bool | None = None
    why_not_learned: str | None = None
    beats_start: bool | None = None
    one_answer: bool = False
    forgetting: float | None = None
    unscored: float | None = None
    healthy: bool | None = None
    kl: float | None = None
    feasible: bool = False
    """Healthy and within the KL budget."""
    initial_test_score: float | None = None
    test_score: float | None = None
    steps: int = 0
    seconds: float = 0.0
    interventions: int = 0
    settled: dict[str, Value] = {}
    reason: Message | None = None
    """Why it failed, stopped or is not healthy."""
    chosen: bool = False
    """The user asked for it, with `--try`."""
    copied_from: str | None = None
    """In a released folder, the trial of the `start_from` study that was taken over as it was."""
    superseded: bool = False
    """It was scored before a change of data, model or code, and so is not ranked."""
    generation: int = 0
    """In population training, the comparisons that it has been through."""
    changes: list[str] = []
    """How population training and `set` changed `params` on the way, as the config's `changes`."""

    @property
    def merit(self) -> float | None:
        return self.score if self.objective is None else self.objective

    @property
    def gained(self) -> bool | None:
        """As far as is known without the test prompts, which decide nothing."""
        return self.learned if self.beats_start is None else self.beats_start

    def ended(self, result: RunResult, kl_budget: float | None = None) -> "TrialRecord":
        """The final record, with every figure that it shares with its run's result."""
        failed, over = result.status == "failed", over_budget(result.kl, kl_budget)
        figures = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in result
            if name in TrialRecord.model_fields
        }
        verdict = {
            "state": "failed" if failed else "pruned" if result.outcome == "pruned" else "complete",
            "healthy": None if failed else result.healthy,
            "feasible": is_feasible(result, kl_budget),
            "reason": "; ".join(filter(None, [result.reason, *result.problems, over])) or None,
        }
        return self.model_copy(update=figures | verdict)


class Chosen(Record):
    """A trial that `--try` asked for."""

    params: dict[str, Value]


class Stretch(Record):
    """What one member of a population did in one generation."""

    generation: int
    number: int
    values: dict[str, Value]
    gain: float | None
    """Change in validation score; `None` where the policy ended infeasible."""
    carried: float
    """The score of the state that it goes on from: its own, or its donor's."""


class Handover(Record):
    trial: TrialRecord
    donor: int | None
    """The trial whose checkpoint it takes over."""


class Generations(Record):
    stretches: list[Stretch] = []
    pending: list[Handover] = []
    """Decided, and written down before any checkpoint is touched, so that a crash loses none."""


class Rerun(Record):
    """One candidate, measured on fresh seeds."""

    number: int
    settled: bool = False
    """Whether it ran with its settled values, in `observe`."""
    seeds: list[int]
    test_scores: list[float | None]
    """One for each seed; `None` where the run failed, was unhealthy or passed the KL budget."""
    mean: float | None
    interval: tuple[float, float] | None
    """95% interval of the mean."""
    failure_rate: float
    without_gain: int = 0
    """Of the seeds that count, those that showed no clear gain over the starting model."""
    score: float | None = None
    """The objective's mean on the validation prompts, which chooses the winner."""
    objective_mean: float | None = None
    """Its mean on the test prompts, where it is not the score."""
    kl: float | None = None
    comparison: Comparison | None = None
    equal_length_gain: float | None = None

    @property
    def failures(self) -> int:
        return round(self.failure_rate * len(self.seeds))


class Confirmation(Record):
    reruns: list[Rerun]
    winner: int | None
    tied_with: list[int] = []
    """Trials that the reruns cannot tell from the winner."""
    steps: int


def over_budget(kl: float | None, kl_budget: float | None) -> str | None:
    if kl is None or kl_budget is None or kl <= kl_budget:
        return None
    return "its KL of {} is over the budget of {}".format(*apart(kl, kl_budget))


def is_feasible(result: RunResult, kl_budget: float | None) -> bool:
    return result.status != "failed" and result.healthy and not over_budget(result.kl, kl_budget)
