"""The searches that are compared. Each gives its winner's config and the steps that it took."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import optuna

from autotune.config.loading import dump_config, with_values
from autotune.config.parameters import Choices
from autotune.config.run_config import RunConfig
from autotune.config.search_space import SearchSpace, load_search_space
from autotune.search.jobs import Job
from autotune.search.plan import make_plan
from autotune.store.ranking import best_trial
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from autotune.store.study_folder import StudyFolder
from benchmarks.search import in_process

SPACE = Path(__file__).with_name("space.yaml")
WORK = Path(__file__).parents[1] / ".work" / "search"
FULL_TRIALS = 24

PEERS = {"random": optuna.samplers.RandomSampler, "tpe": optuna.samplers.TPESampler}
OURS = {
    "ours": {},
    "ours_no_pruning": {"scheduler": "none"},
    "ours_no_watchdog": {"watchdog.mode": "off"},
    "ours_neither": {"scheduler": "none", "watchdog.mode": "off"},
}


@dataclass(frozen=True)
class Outcome:
    config: RunConfig | None
    """The winner's; `None` if no trial ended healthy."""
    params: dict
    settled: dict
    score: float | None
    trials: int
    steps: int


def measure(config: RunConfig) -> RunResult:
    """One whole run. Arms that ask for the very same run share it."""
    name = hashlib.sha256(dump_config(config, Path()).encode()).hexdigest()[:16]
    folder = RunFolder(WORK / "runs" / name)
    in_process.run(Job(config, folder))
    return folder.read_result()


def search(arm: str, seed: int) -> Outcome:
    return _peer(arm, seed) if arm in PEERS else _ours(arm, seed)


def _peer(arm: str, seed: int) -> Outcome:
    """Optuna as it comes: default settings, full trials, and the best validation score wins."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = load_search_space(SPACE, {"seed": seed, "watchdog.mode": "off"})
    steps = []

    def objective(trial: optuna.Trial) -> float:
        result = measure(space.config_for(_suggest(trial, space)))
        steps.append(result.steps)
        return result.score or 0.0

    study = optuna.create_study(direction="maximize", sampler=PEERS[arm](seed=seed))
    study.optimize(objective, n_trials=FULL_TRIALS)
    params = study.best_params
    return Outcome(space.config_for(params), params, {}, study.best_value, len(steps), sum(steps))


def _suggest(trial: optuna.Trial, space: SearchSpace) -> dict:
    return {
        key: trial.suggest_categorical(key, parameter.values)
        if isinstance(parameter, Choices)
        else trial.suggest_float(key, parameter.low, parameter.high, log=parameter.log)
        for key, parameter in space.parameters.items()
    }


def _ours(arm: str, seed: int) -> Outcome:
    budget = FULL_TRIALS * load_search_space(SPACE).base.steps // 3
    plan = make_plan(load_search_space(SPACE, {"seed": seed, "budget": budget, **OURS[arm]}))
    trials = in_process.sweep(plan, StudyFolder(WORK / f"{arm}-{seed}")).trials
    steps = sum(trial.steps for trial in trials)
    if (best := best_trial(trials)) is None:
        return Outcome(None, {}, {}, None, len(trials), steps)
    return Outcome(plan.config_of(best), best.params, best.settled, best.score, len(trials), steps)


def unaided(outcome: Outcome) -> RunConfig | None:
    """The winner as a trainer without the autopilot would run it."""
    values = {**outcome.settled, "watchdog.mode": "off"}
    return outcome.config and with_values(outcome.config, values)
