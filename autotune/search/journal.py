"""The study as Optuna's own tools read it: a mirror of the folder, trial for trial."""

import json
import logging
from collections.abc import Sequence

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from autotune.config.parameters import Choices, Parameter
from autotune.config.search_space import SearchSpace
from autotune.process.redaction import file_mode
from autotune.search import axes
from autotune.search.surrogate import constraints
from autotune.store import files
from autotune.store.run_records import Value
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import TrialRecord

_STATES = {
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


class _Unlocked:
    """The study's own lock keeps other sweeps out. Optuna's would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class Journal:
    def __init__(self, folder: StudyFolder, space: SearchSpace, name: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder, self._space, self._name = folder, space, name

    def open(self, trials: Sequence[TrialRecord]) -> None:
        """Catch up with the folder, or start again where the journal is damaged or out of date."""
        try:
            self._catch_up(trials)
        except OSError:
            raise
        except Exception as error:
            logging.getLogger(__name__).warning("Rebuilding the Optuna journal: %s", error)
            self._folder.journal_path.unlink()
            self._catch_up(trials)

    def record(self, trial: TrialRecord) -> None:
        """Add a trial that has started, or finish one that has ended."""
        if trial.number >= self._count:
            self._study.add_trial(self._started(trial))
            self._count += 1
        if trial.state != "running":
            self._finish(trial)

    def _catch_up(self, trials: Sequence[TrialRecord]) -> None:
        path = self._folder.journal_path
        path.touch(file_mode())
        if path.read_bytes()[-1:] not in b"\n":
            files.write_lines(path, list(files.read_lines(path)))
        self._storage = JournalStorage(JournalFileBackend(str(path), _Unlocked()))  # type: ignore[arg-type]
        pareto = self._space.settings.pareto
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=self._name,
            directions=["maximize", "minimize"] if pareto else ["maximize"],
            load_if_exists=True,
        )
        known = self._study.get_trials(deepcopy=False)
        self._count = len(known)
        if len(known) > len(trials) or not all(map(self._agrees, known, trials)):
            raise ValueError("it disagrees with the folder")
        for trial in trials:
            if trial.number >= len(known) or known[trial.number].state == TrialState.RUNNING:
                self.record(trial)

    def _agrees(self, theirs: optuna.trial.FrozenTrial, trial: TrialRecord) -> bool:
        if theirs.state != TrialState.RUNNING:
            return theirs.state == _STATES[trial.state]
        # A member of a population takes over its donor's values, and Optuna's cannot change.
        return theirs.params == self._started(trial).params

    def _started(self, trial: TrialRecord) -> optuna.trial.FrozenTrial:
        # A baseline's value may lie outside the range, and then only its attributes show it.
        inside = {
            key: parameter
            for key, parameter in self._space.parameters.items()
            if axes.to_unit(parameter, trial.params[key]) is not None
        }
        return optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params={key: _plain(trial.params[key]) for key in inside},
            distributions={key: _distribution(parameter) for key, parameter in inside.items()},
            user_attrs={"baseline": trial.baseline, **trial.params} if trial.baseline else {},
        )

    def _finish(self, trial: TrialRecord) -> None:
        study_id = self._storage.get_study_id_from_name(self._name)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        live = optuna.Trial(self._study, trial_id)
        settings = self._space.settings
        if not settings.pareto and settings.objective == "score":
            for signals in self._folder.forgiving().run(trial.number).read_metrics():
                if signals.score is not None:
                    self._storage.set_trial_intermediate_value(
                        trial_id, signals.step, signals.score
                    )
        for name, violation in constraints(trial, settings.kl_budget).items():
            if name not in live.constraints:
                live.set_constraint(name, violation)
        for name in ("healthy", "kl", "test_score", "interventions", "reason"):
            live.set_user_attr(name, getattr(trial, name))
        values = None
        if trial.state == "complete" or (trial.state == "pruned" and trial.merit is not None):
            # A model that has become NaN has no score, and Optuna insists on one.
            score = -float("inf") if trial.merit is None else trial.merit
            values = [score, trial.kl or 0.0] if settings.pareto else [score]
        self._storage.set_trial_state_values(trial_id, _STATES[trial.state], values)


def _distribution(parameter: Parameter) -> BaseDistribution:
    if isinstance(parameter, Choices):
        return CategoricalDistribution([_plain(value) for value in parameter.values])
    if parameter.integer:
        return IntDistribution(int(parameter.low), int(parameter.high), log=parameter.log)
    return FloatDistribution(parameter.low, parameter.high, log=parameter.log)


def _plain(value: Value) -> bool | int | float | str | None:
    """Optuna's choices are scalars. `[0, 1]` and `[0.0, 1.0]` must give the same one."""
    if not isinstance(value, list):
        return value
    return json.dumps([item if isinstance(item, str) else float(item) for item in value])
