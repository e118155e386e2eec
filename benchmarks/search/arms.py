"""The searches that are compared. Each gives its winner's config and the steps that it took."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import optuna

from autotune.config.loading import dump_config, with_values
from autotune.config.run_config import RunConfig
from autotune.config.search_space import SearchSpace, load_search_space
from autotune.judge.ranking import best_trial
from autotune.search.jobs import Job
from autotune.search.plan import make_plan
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from autotune.store.study_folder import StudyFolder
from benchmarks import verbs
from benchmarks.search import in_process

WORK = Path(__file__).parents[1] / ".work" / "search"
FULL_TRIALS = 24
_SHARE = 5
"""Our budget is the peers' steps over this."""

PEERS = {"random": optuna.samplers.RandomSampler, "tpe": optuna.samplers.TPESampler}
OURS, OURS_AUTO, ONE_RUN = "ours", "ours_lr_auto", "one_auto_run"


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


def search(task: str, arm: str, seed: int) -> Outcome:
    if arm == ONE_RUN:
        config = _space(task, {"seed": seed, "actor.lr": "auto"}).base
        return Outcome(config, {}, {}, measure(config).score, 1, config.steps)
    return _peer(task, arm, seed) if arm in PEERS else _ours(task, arm, seed)


def _space(task: str, values: dict) -> SearchSpace:
    base = verbs.settings() if task == "verbs" else {}
    return load_search_space(Path(__file__).with_name(f"{task}.yaml"), base | values)


def _peer(task: str, arm: str, seed: int) -> Outcome:
    """Optuna as it comes: default settings, full trials, and the best validation score wins."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = _space(task, {"seed": seed, "watchdog.mode": "off"})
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
        key: trial.suggest_categorical(key, parameter.choices)
        if parameter.choices
        else trial.suggest_float(key, parameter.low, parameter.high, log=parameter.log)
        for key, parameter in space.parameters.items()
    }


def _ours(task: str, arm: str, seed: int) -> Outcome:
    values = {"seed": seed, "budget": FULL_TRIALS * _space(task, {}).base.steps // _SHARE}
    space = _space(task, values | ({"actor.lr": "auto"} if arm == OURS_AUTO else {}))
    if arm == OURS_AUTO:
        others = {key: span for key, span in space.parameters.items() if key != "actor.lr"}
        space = replace(space, parameters=others)
    plan = make_plan(space)
    trials = in_process.sweep(plan, StudyFolder(WORK / f"{task}-{arm}-{seed}")).trials
    steps = sum(trial.steps for trial in trials)
    if (best := best_trial(trials)) is None:
        return Outcome(None, {}, {}, None, len(trials), steps)
    return Outcome(plan.config_of(best), best.params, best.settled, best.score, len(trials), steps)


def unaided(outcome: Outcome) -> RunConfig | None:
    """The winner as a trainer without the autopilot would run it."""
    values = {**outcome.settled, "watchdog.mode": "off"}
    return outcome.config and with_values(outcome.config, values)
