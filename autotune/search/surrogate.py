"""Optuna's TPE or GP, told about the trials so far."""

import bisect
import random
import warnings
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from autotune.config.search_space import SearchSpace
from autotune.store.ranges import Range
from autotune.store.run_records import Value
from autotune.store.study_records import TrialRecord

_OWN_TRIALS_SUFFICE = 20
"""With this many of its own, a study stops listening to an earlier one."""


class Surrogate:
    """Scores are told as ranks within their own study.

    A collapsed run then cannot swamp the differences between good ones, a pruned trial has a
    place below those that finished, and a small model's scores can guide a large one's.
    """

    def __init__(
        self,
        kind: str,
        space: SearchSpace,
        trials: Sequence[TrialRecord],
        earlier: Sequence[TrialRecord],
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._parameters = space.parameters
        self._settings = space.settings
        self._draw = random.Random(f"{space.base.seed}/{len(trials)}")
        self._distributions = {key: _distribution(p) for key, p in space.parameters.items()}
        self._study = optuna.create_study(
            sampler=self._sampler(kind), directions=["maximize"] * (1 + self._settings.pareto)
        )
        if len(trials) < _OWN_TRIALS_SUFFICE:
            self._tell(earlier)
        self._tell(trials)

    def ask(self) -> dict[str, Value]:
        with warnings.catch_warnings(action="ignore"):
            self._asked = self._study.ask(self._distributions)
        return {
            key: parameter.at(self._asked.params[key])
            if parameter.is_ordered
            else parameter.level(self._asked.params[key])
            for key, parameter in self._parameters.items()
        }

    def reject(self) -> None:
        """The last proposal cannot run, or has already; the next should lie elsewhere."""
        for name, violation in constraints(_NEVER_RAN, self._settings.kl_budget).items():
            self._asked.set_constraint(name, violation)
        self._study.tell(self._asked, [0.0] * len(self._study.directions))

    def _sampler(self, kind: str) -> optuna.samplers.BaseSampler:
        seed = self._draw.getrandbits(32)
        with warnings.catch_warnings(action="ignore"):
            if kind == "gp":
                return optuna.samplers.GPSampler(seed=seed, n_startup_trials=0)
            return optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, multivariate=True)

    def _tell(self, trials: Sequence[TrialRecord]) -> None:
        ended = [trial for trial in trials if trial.state != "running"]
        merits = _ranks([_merit(trial) for trial in ended])
        drifts = [(t.state == "complete", t.kl is not None, -(t.kl or 0.0)) for t in ended]
        closeness = _ranks(drifts)
        for trial, merit, close in zip(ended, merits, closeness, strict=True):
            self._add(
                trial,
                values=[merit, close] if self._settings.pareto else [merit],
                constraints=constraints(trial, self._settings.kl_budget),
            )
        for trial in trials:
            if trial.state == "running":
                self._add(trial, state=TrialState.RUNNING)

    def _add(self, trial: TrialRecord, **outcome: object) -> None:
        params: dict[str, float] = {}
        for key, parameter in self._parameters.items():
            # An earlier study may not have swept this key, and then says nothing about it.
            known = key in trial.params
            place = parameter.place(trial.params[key]) if known else self._draw.random()
            if place is None:
                return
            ordered = parameter.is_ordered
            params[key] = place if ordered else int(place * (parameter.levels or 1))
        self._study.add_trial(
            optuna.trial.create_trial(params=params, distributions=self._distributions, **outcome)  # type: ignore[arg-type]
        )


_NEVER_RAN = TrialRecord(number=0, state="failed", params={})


def constraints(trial: TrialRecord, kl_budget: float | None) -> dict[str, float]:
    """In Optuna's terms: a value above zero is a violation."""
    violations = {"health": -1.0 if trial.healthy and not trial.superseded else 1.0}
    if kl_budget is not None:
        violations["kl_budget"] = min((trial.kl or 0.0) / kl_budget - 1, 1.0)
    return violations


def _distribution(parameter: Range) -> BaseDistribution:
    if parameter.is_ordered:
        return FloatDistribution(0.0, 1.0)
    return CategoricalDistribution(range(parameter.levels or 1))


def _merit(trial: TrialRecord) -> tuple[float, ...]:
    if not trial.feasible or trial.merit is None:
        return (0, bool(trial.healthy))
    if trial.state == "pruned":
        return (1, trial.steps, trial.merit)
    return (2, trial.merit, -trial.interventions)


def _ranks(keys: Sequence[tuple[float, ...]]) -> list[float]:
    """From 0 to 1, with equal keys sharing a rank."""
    order = sorted(keys)
    return [
        (bisect.bisect_left(order, key) + bisect.bisect_right(order, key)) / (2 * len(keys))
        for key in keys
    ]
