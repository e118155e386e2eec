"""The supervision of a trainer that we know only by what it logs: TRL's, or a command's."""

from collections import deque
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict

from autotune.config.run_config import RunConfig
from autotune.drivers.curve import LoggedCurve
from autotune.drivers.protocols import Restorer, Tunable
from autotune.drivers.supervisor import Supervisor
from autotune.pilot.actions import Abilities, Action
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import FORMAT, Record
from trainer.interface import Knobs
from trainer.signals import Signals


class LoggedState(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    step: int
    seconds: float
    knobs: Knobs
    pilot: dict[str, Any]
    curve: list[dict[str, Any]]


class LoggedRun:
    """Without a `saved` state to go on from, it starts the folder's records afresh."""

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        abilities: Abilities,
        trainer: Tunable,
        restorer: Restorer,
        saved: LoggedState | None,
    ) -> None:
        records = [Signals.of_row(row) for row in saved.curve] if saved else []
        self.curve = LoggedCurve(config, restorer, records)
        self.supervisor = Supervisor(config, folder, abilities, trainer, restorer, self.curve)
        self.written: deque[Signals] = deque()
        """Records in the folder that the driver has not taken yet."""
        self._held: Signals | None = None
        self._recorded = saved.step if saved else -1
        if saved:
            self.supervisor.resume(saved.step, saved.seconds, saved.pilot)
            self.supervisor.state.weights_step = records[-1].step if records else 0
            trainer.set_knobs(saved.knobs)
        folder.cut_back(self._recorded)

    def observe(self, signals: Signals) -> list[Action]:
        self.add(signals)
        self.curve.add(signals)
        actions, held = self.supervisor.observe(signals), self._held
        if held and held.score is not None and any(a.kind == "rollback" for a in actions):
            # Pruning compares the policies that runs go on with, not discarded ones.
            self._held = replace(held, score=self.curve.standing().score)
        return actions

    def add(self, signals: Signals) -> None:
        """Hold a record until `flush`, as its validation may follow on a line of its own."""
        if self._held is not None and self._held.step == signals.step:
            self._held = Signals.of_row(self._held.row() | signals.row())
        elif signals.step > self._recorded:
            self.flush()
            self._held, self.supervisor.state.step = signals, signals.step

    def flush(self) -> None:
        signals, self._held = self._held, None
        if signals is None:
            return
        every = self.supervisor.validation_steps(self.supervisor.config.steps)
        due = signals.step // every > max(self._recorded, 0) // every
        if not self.curve.validates:
            signals = replace(signals, score=None)
        if signals.score is not None or (due and not self.curve.validates):
            standing = self.curve.standing()
            score = signals.score if self.curve.validates else standing.score
            signals = replace(signals, score=score, healthy=not standing.problems)
        self.supervisor.folder.append_metrics(signals)
        self._recorded = signals.step
        self.written.append(signals)

    def state(self) -> LoggedState:
        self.flush()
        return LoggedState(
            step=self.supervisor.state.step,
            seconds=self.supervisor.seconds,
            knobs=self.supervisor.trainer.knobs,
            pilot=self.supervisor.pilot.state_dict(),
            curve=[signals.row() for signals in self.curve.records],
        )
