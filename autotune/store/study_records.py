"""The records in a study folder."""

from typing import Literal

from autotune.store.run_records import FORMAT, Record, Value

TrialState = Literal["complete", "pruned", "failed", "running"]


class Range(Record):
    """How one parameter was searched: between bounds, or among choices."""

    low: float | None = None
    high: float | None = None
    log: bool = False
    choices: list[Value] | None = None


class Manifest(Record):
    """What a study was asked to do."""

    format: int = FORMAT
    name: str
    trials: int
    """Trials asked for, baselines included."""
    parameters: dict[str, Range]
    kl_budget: float | None = None
    pareto: bool = False
    command: list[str] = []
    """The arguments that repeat the sweep, with relative paths."""
    versions: dict[str, str] = {}


class TrialRecord(Record):
    number: int
    state: TrialState
    params: dict[str, Value]
    """The swept keys, as sampled, under their own names rather than aliases."""
    baseline: str | None = None
    """A preset's name, or `yours`; `None` for a trial that the sampler proposed."""
    score: float | None = None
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
    reason: str | None = None
    """Why it failed, stopped or is not healthy."""


class Rerun(Record):
    """One candidate, measured on fresh seeds."""

    number: int
    settled: bool = False
    """Whether it ran with its settled values, in `observe`."""
    seeds: list[int]
    test_scores: list[float | None]
    mean: float | None
    interval: tuple[float, float] | None
    """95% interval of the mean."""
    failure_rate: float
    equal_length_gain: float | None = None


class Confirmation(Record):
    reruns: list[Rerun]
    winner: int | None
    tied_with: list[int] = []
    """Trials that the reruns cannot tell from the winner."""
    steps: int
