"""The supervision of a trainer that we know only by what it logs: TRL's, or a command's."""

from collections import deque
from dataclasses import replace
from statistics import fmean
from typing import Any

from pydantic import ConfigDict

from autotune.config.run_config import RunConfig
from autotune.outside.curve import LoggedCurve, validation_sets
from autotune.pilot.actions import Abilities, Action
from autotune.run.protocols import Restorer, Tunable
from autotune.run.supervisor import Supervisor
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import FORMAT, Record
from trainer.knobs import Knobs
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
        total_steps: int,
    ) -> None:
        records = [Signals.of_row(row) for row in saved.curve] if saved else []
        self.curve = LoggedCurve(config, restorer, records)
        self.supervisor = Supervisor(config, folder, abilities, trainer, restorer, self.curve)
        self.written: deque[Signals] = deque()
        """Records in the folder that the driver has not taken yet."""
        self._held: Signals | None = None
        self._validation_steps = self.supervisor.validation_steps(total_steps)
        self._sets: set[str] = set()
        """Those of the last whole validation."""
        self.validating = False
        """Whether some sets of the held record's validation may be still to come."""
        self._recorded = saved.step if saved else -1
        if saved:
            self.supervisor.resume(saved.step, saved.seconds, saved.pilot)
            self.supervisor.state.weights_step = records[-1].step if records else 0
            trainer.set_knobs(saved.knobs)
        folder.cut_back(self._recorded)

    def observe(self, signals: Signals, *, whole: bool = False) -> list[Action]:
        """TRL logs each validation set on a line of its own. In a `whole` record, all have come."""
        if not validation_sets(signals):
            self.add(signals)
            return self._judge(signals)
        self.add(replace(signals, score=None))
        sets = validation_sets(self._held or signals)
        self.validating = not whole and not (self._sets and self._sets <= sets.keys())
        if self.validating:
            return self._judge(replace(signals, score=None)) if signals.reward is not None else []
        return self._judge(self._scored(signals, sets))

    def _scored(self, signals: Signals, sets: dict[str, float]) -> Signals:
        self._sets, self.validating = set(sets), False
        chosen = [f"score/{name}" for name in self.supervisor.config.outside.score_sets] or [*sets]
        if unknown := [key.removeprefix("score/") for key in chosen if key not in sets]:
            known = ", ".join(key.removeprefix("score/") for key in sets)
            said = f"`outside.score_sets` names {unknown[0]}, but the trainer validates on {known}"
            self.supervisor.end("failed", said)
            return replace(signals, score=None)
        score = fmean(sets[key] for key in chosen)
        self._held = self._held and replace(self._held, score=score)
        return replace(signals, score=score, named={**signals.named, **sets})

    def _judge(self, signals: Signals) -> list[Action]:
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
        if self._held and self.validating:
            # Only now is it known which sets there are.
            place = Signals(self._held.step, self._held.policy_step)
            self._judge(self._scored(place, validation_sets(self._held)))
        signals, self._held = self._held, None
        if signals is None:
            return
        every = self._validation_steps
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
        if not self.validating:
            self.flush()
        return LoggedState(
            step=self.supervisor.state.step,
            seconds=self.supervisor.seconds,
            knobs=self.supervisor.trainer.knobs,
            pilot=self.supervisor.pilot.state_dict(),
            curve=[signals.row() for signals in self.curve.records],
        )
