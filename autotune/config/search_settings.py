"""The top-level keys of a search-space file, other than `base` and `parameters`."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from autotune.config.run_config import Preset
from trainer.errors import InputError
from trainer.section import Is, Section

MAX_TRIALS = 10_000
Unit = Literal["steps", "hours", "gpu-hours"]

_BUDGET = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*([a-z]*)")
_UNITS: dict[str, tuple[Unit, float]] = {
    **dict.fromkeys(("", "step", "steps"), ("steps", 1)),
    **dict.fromkeys(("h", "hr", "hour", "hours"), ("hours", 1)),
    **dict.fromkeys(("m", "min", "minute", "minutes"), ("hours", 1 / 60)),
    **dict.fromkeys(("gpuh", "gpuhour", "gpuhours"), ("gpu-hours", 1)),
}


@dataclass(frozen=True)
class Budget:
    amount: float
    unit: Unit

    @classmethod
    def parse(cls, text: str) -> "Budget":
        match = _BUDGET.fullmatch(re.sub(r"(?<=gpu)[-_ ]", "", text.strip().lower()))
        if not match or match[2] not in _UNITS or not 0 < float(match[1]) < 1e15:
            raise InputError(
                f"{text!r} is not a budget; write a positive amount and its unit, such as "
                "2000steps, 90min, 6h or 48gpu-hours"
            )
        unit, scale = _UNITS[match[2]]
        return cls(float(match[1]) * scale, unit)

    def __str__(self) -> str:
        return f"{self.amount:g} {self.unit}"


class PruningSettings(Section):
    first_check: Annotated[float, Field(gt=0, lt=1)] = 0.25
    """Share of its steps that a trial runs before it can be pruned."""
    reduction: Annotated[float, Field(ge=1.5)] = 2
    """ASHA keeps one trial in this many at each check, and checks this many times later."""


class PopulationSettings(Section):
    generations: Annotated[int, Field(ge=2, le=100)] = 4
    """Stretches that a run is divided into. Members are compared after each but the last."""
    replace: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """Share of the population that takes over a better member's state at each comparison."""


class ConfirmationSettings(Section):
    top: PositiveInt = 2
    """How many of the best sampled trials `--confirm` runs again, beside the baselines."""
    seeds: Annotated[int, Field(ge=2, le=100)] = 3
    """Fresh seeds for each."""
    steps: PositiveInt | None = None
    """Length of each rerun; that of the trial if unset."""


class ResourceSettings(Section):
    cpus: PositiveInt | None = None
    """Cores, and so threads, for each worker of a trial; the machine's are divided if unset."""
    gpus: NonNegativeFloat | None = None
    """GPUs for each worker or `command`, such as 0.25 to share one; 1 if unset and there is one."""
    concurrent: PositiveInt | None = None
    """Most trials at a time; as many as fit if unset."""

    @field_validator("gpus")
    @classmethod
    def _whole_above_one(cls, gpus: float | None) -> float | None:
        if gpus is not None and gpus > 1 and not gpus.is_integer():
            raise ValueError("more than one GPU must be a whole number")
        return gpus


class SearchSettings(Section):
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    """Trials to run, baselines included. If unset: 8, or all that `budget` or the grid allows."""
    budget: str | None = None
    """Most compute for the whole study, across restarts: `2000steps`, `6h` or `48gpu-hours`."""
    sampler: Literal["auto", "tpe", "gp", "random", "qmc", "grid"] = "auto"
    """What proposes the trials, seeded by `seed`. `auto` is `gp` up to 50 trials, else `tpe`."""
    scheduler: Literal["asha", "median", "none", "pbt", "pb2"] = "asha"
    """What ends weak trials early or, in population training, replaces them."""
    objective: Annotated[str, Field(min_length=1), Is.BASIC] = "score"
    """What ranks the trials: `score`, `monitor`, `pass@K`, or the name of a reward component or a
    validation set."""
    kl_budget: PositiveFloat | None = None
    """A trial whose reference KL ends above this, in nats per token, cannot win."""
    pareto: bool = False
    """Search for high score and low KL together, and report the front."""
    baselines: tuple[Preset, ...] = ("conservative", "aggressive")
    """Presets that run unpruned for the winner to beat, after the base as it stands (`yours`)."""
    start_from: Annotated[str | None, Is.PATH] = None
    """The folder of an earlier study, whose trials guide the sampler."""
    keep_models: PositiveInt = 5
    """Trained models are kept for this many of the best trials, and for the baselines."""
    pruning: PruningSettings = PruningSettings()
    population: PopulationSettings = PopulationSettings()
    confirmation: ConfirmationSettings = ConfirmationSettings()
    resources: ResourceSettings = ResourceSettings()

    @field_validator("budget", mode="before")
    @classmethod
    def _readable_budget(cls, budget: object) -> str | None:
        if budget is None:
            return None
        Budget.parse(str(budget))
        return str(budget)
