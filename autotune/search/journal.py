"""The study as Optuna's own tools read it: a mirror of the folder's ended trials, in order."""

import itertools
import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from autotune.config.search_space import SearchSpace
from autotune.process.redaction import file_mode
from autotune.search.surrogate import constraints
from autotune.store.ranges import Range
from autotune.store.run_records import Value
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import TrialRecord

_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_NOTED = {"healthy", "kl", "test_score", "interventions", "reason"}


class Journal:
    def __init__(
        self, folder: StudyFolder, space: SearchSpace, name: str, trials: Sequence[TrialRecord]
    ) -> None:
        """Starts again where the journal is damaged, or disagrees with the folder."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder, self._space, self._name = folder, space, name
        with suppress(Exception):
            whole = folder.journal_path.read_bytes().endswith(b"\n")
            known = [trial.state for trial in self._open()]
            if whole and known == [_STATES.get(trial.state) for trial in trials[: len(known)]]:
                return
        folder.journal_path.unlink(missing_ok=True)
        self._open()

    def catch_up(self, trials: Sequence[TrialRecord]) -> None:
        """Optuna numbers trials as they are added, so one waits for those before it to end."""
        new = trials[len(self._study.get_trials(deepcopy=False)) :]
        for trial in itertools.takewhile(lambda trial: trial.state != "running", new):
            self._study.add_trial(self._frozen(trial))

    def _open(self) -> list[FrozenTrial]:
        path = self._folder.journal_path
        path.touch(file_mode())
        # The study's own lock keeps other sweeps out. Optuna's would outlive a killed process.
        self._study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(path), threading.Lock())),  # type: ignore[arg-type]
            study_name=self._name,
            directions=["maximize", "minimize"] if self._space.settings.pareto else ["maximize"],
            load_if_exists=True,
        )
        return self._study.get_trials(deepcopy=False)

    def _frozen(self, trial: TrialRecord) -> FrozenTrial:
        settings, ranges = self._space.settings, self._space.parameters
        # A baseline's value may lie outside the range, and then only its attributes show it.
        inside = [key for key in ranges if ranges[key].place(trial.params[key]) is not None]
        notes = {"baseline": trial.baseline, **trial.params} if trial.baseline else {}
        # A model that has become NaN has no score, and Optuna insists on one.
        score = -float("inf") if trial.merit is None else trial.merit
        values = [score, trial.kl or 0.0] if settings.pareto else [score]
        curve = self._folder.forgiving().run(trial.number).read_curves(["score"]).get("score", ())
        by_score = not settings.pareto and settings.objective == "score"
        frozen = optuna.trial.create_trial(
            state=_STATES[trial.state],
            values=None if trial.state == "failed" else values,
            params={key: _plain(trial.params[key]) for key in inside},
            distributions={key: _distribution(ranges[key]) for key in inside},
            user_attrs=notes | trial.model_dump(include=_NOTED),
            intermediate_values=dict(zip(*curve, strict=True)) if by_score else {},
            constraints=constraints(trial, settings.kl_budget),
        )
        if frozen.datetime_start:
            frozen.datetime_start -= timedelta(seconds=trial.seconds)
        return frozen


def _distribution(searched: Range) -> BaseDistribution:
    if searched.choices:
        return CategoricalDistribution([_plain(value) for value in searched.choices])
    low, high = searched.low or 0, searched.high or 0
    if searched.integer:
        return IntDistribution(int(low), int(high), log=searched.log)
    return FloatDistribution(low, high, log=searched.log)


def _plain(value: Value) -> bool | int | float | str | None:
    """Optuna's choices are scalars."""
    return json.dumps(value) if isinstance(value, list) else value
