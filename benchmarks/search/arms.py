"""The searches that are compared. Each gives its winner's config and the steps that it took."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import optuna

from autotune.config.loading import dump_config
from autotune.config.run_config import RunConfig
from autotune.config.search_space import SearchSpace, load_search_space
from autotune.judge.ranking import best_trial
from autotune.search.jobs import Job
from autotune.search.plan import make_plan
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from autotune.store.study_folder import StudyFolder
from benchmarks import verbs
from benchmarks.kinds import sealed_half
from benchmarks.kinds.kind import WORK, data_files
from benchmarks.kinds.pretrained import PYTHIA
from benchmarks.search import in_process

_TRIALS, _SHARE = 24, 5
"""Our budget is the peer's steps over that share."""
TASKS = {
    "arithmetic": lambda: {"task": "arithmetic", "algorithm": "grpo"},
    "verbs": lambda: {**verbs.settings(), "model.path": PYTHIA},
    "digits": lambda: _tested_on_gold("digits"),
    "number_sorting": lambda: _tested_on_gold("number_sorting"),
}


@dataclass(frozen=True)
class Outcome:
    config: RunConfig | None
    """The winner's; `None` if no trial ended healthy."""
    params: dict
    trials: int
    steps: int


def _tested_on_gold(name: str) -> dict:
    task = getattr(sealed_half, name)()
    return {**task.values, **data_files(f"{name}-gold", test=task.questions), "eval.prompts": 256}


def measure(config: RunConfig) -> RunResult:
    """One whole run. Arms that ask for the very same run share it."""
    name = hashlib.sha256(dump_config(config, Path()).encode()).hexdigest()[:16]
    folder = RunFolder(WORK / "search" / "runs" / name)
    if folder.final_result() is None:
        in_process.run(Job(config, folder))
    return folder.read_result()


def _space(task: str, values: dict) -> SearchSpace:
    """A wide one, as somebody who knows nothing about the task would write it."""
    lowest = 1e-7 if task == "verbs" else 1e-5
    parameters = {
        "actor.lr": {"low": lowest, "high": 1e4 * lowest, "log": True},
        "kl.coef": {"low": 1e-4, "high": 1, "log": True},
        "actor.entropy_coef": {"low": 1e-4, "high": 0.3, "log": True},
        "actor.epochs": [1, 2],
    }
    base = {**TASKS[task](), "tracking": [], "checkpoint.save_model": False}
    return load_search_space({"base": base, "parameters": parameters, "baselines": []}, values)


def tpe(task: str, seed: int) -> Outcome:
    """Optuna as it comes: default settings, full trials, and the best validation score wins."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = _space(task, {"seed": seed, "watchdog.mode": "off", "eval.every_steps": 10**6})

    def objective(trial: optuna.Trial) -> float:
        return measure(space.config_for(_suggest(trial, space))).score or 0.0

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=_TRIALS)
    params = study.best_params
    return Outcome(space.config_for(params), params, _TRIALS, _TRIALS * space.base.steps)


def _suggest(trial: optuna.Trial, space: SearchSpace) -> dict:
    return {
        key: trial.suggest_categorical(key, parameter.choices)
        if parameter.choices
        else trial.suggest_float(key, parameter.low, parameter.high, log=parameter.log)
        for key, parameter in space.parameters.items()
    }


def ours(task: str, seed: int) -> Outcome:
    """`auto` takes back the rate that a built-in task has of its own, which TPE is not told."""
    budget = _TRIALS * _space(task, {}).base.steps // _SHARE
    plan = make_plan(_space(task, {"seed": seed, "budget": budget, "actor.lr": "auto"}))
    trials = in_process.sweep(plan, StudyFolder(WORK / "search" / f"{task}-{seed}")).trials
    steps = sum(trial.steps for trial in trials)
    if (best := best_trial(trials)) is None:
        return Outcome(None, {}, len(trials), steps)
    return Outcome(plan.config_of(best), best.params, len(trials), steps)


def untuned(task: str, seed: int) -> Outcome:
    config = _space(task, {"seed": seed, "actor.lr": "auto"}).base
    return Outcome(config, {}, 1, config.steps)
