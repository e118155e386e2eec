"""What the benchmark runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from autotune.config.loading import load_run_config
from autotune.config.run_config import RunConfig
from benchmarks.autopilot import faults

BEST_LR = {("arithmetic", "ppo"): 1e-3, ("arithmetic", "grpo"): 1e-3, ("sentiment", "ppo"): 2e-5}
"""The best rates without a watchdog. `--scan` tries half and twice each."""

SEEDS = range(5)
TUNED_SEEDS = range(10)
"""Well-tuned runs get more seeds, so that one rollback in twenty runs can be seen."""
SENTIMENT_SEEDS = range(3)
TUNING_SEEDS = range(100, 103)
"""Rates and thresholds were chosen on seeds from 100 up, and on no others."""


@dataclass(frozen=True)
class Scenario:
    lr_factor: float = 1
    fault: faults.Fault | None = None
    values: Mapping[str, object] = field(default_factory=dict)
    monitored: bool = False
    """Whether the true reward is given as the independent score, to every arm alike."""


RATES = {f"{factor}x": Scenario(lr_factor=factor) for factor in (3, 10, 30, 100)}
FAULTS = {
    "nan_rewards": Scenario(fault=faults.nan_rewards),
    "outliers": Scenario(fault=faults.outliers),
    "inverted": Scenario(fault=faults.inverted),
    "hackable": Scenario(fault=faults.hackable, monitored=True),
    "no_kl": Scenario(values={"kl.coef": 0}),
    "diverging_critic": Scenario(values={"critic.lr": 30.0}),
}
SCENARIOS = {"tuned": Scenario(), **RATES, **FAULTS}

ARMS: dict[str, dict[str, object]] = {
    "off": {"watchdog.mode": "off"},
    "table": {"watchdog.mode": "table"},
    "auto": {},
    "early_stop": {"watchdog.guard.form": "early_stop"},
    "weights_only": {"watchdog.guard.max_copy_gb": 1e-9},
    "conservative": {"preset": "conservative"},
    "aggressive": {"preset": "aggressive"},
}
_CHECKPOINTS = 8


@dataclass(frozen=True)
class Cell:
    task: str
    algorithm: str
    scenario: str
    arm: str
    seed: int
    extra: tuple[tuple[str, object], ...] = ()

    def config(self) -> RunConfig:
        scenario = SCENARIOS[self.scenario]
        values = {
            "task": self.task,
            "algorithm": self.algorithm,
            "seed": self.seed,
            "actor.lr": BEST_LR[self.task, self.algorithm] * scenario.lr_factor,
            "tracking": [],
            "checkpoint.save_model": False,
            **scenario.values,
            **ARMS[self.arm],
            **dict(self.extra),
        }
        if self.arm == "off" and self.task == "arithmetic" and "eval.every_steps" not in values:
            # Twice the usual validations, to give the best checkpoint more to choose from.
            values["eval.every_steps"] = load_run_config(None, values).steps // _CHECKPOINTS
        return load_run_config(None, values)


def plan() -> Iterator[Cell]:
    for algorithm in ("ppo", "grpo"):
        for scenario in SCENARIOS:
            if scenario == "diverging_critic" and algorithm == "grpo":
                continue
            for arm in _arms(scenario):
                many = scenario == "tuned" and arm in ("off", "auto")
                for seed in TUNED_SEEDS if many else SEEDS:
                    yield Cell("arithmetic", algorithm, scenario, arm, seed)
    for scenario in ("tuned", "10x", "100x"):
        for arm in ("off", "table", "auto"):
            for seed in SENTIMENT_SEEDS:
                yield Cell("sentiment", "ppo", scenario, arm, seed)


def _arms(scenario: str) -> list[str]:
    if scenario == "tuned":
        return list(ARMS)
    return ["off", "table", "auto", *(["early_stop", "weights_only"] if scenario in RATES else [])]
