"""The pilot and the run folder of a trainer that we know only by what it logs."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

from pydantic import ConfigDict

from autotune.config.run_config import RunConfig
from autotune.drivers.command.curve import Curve
from autotune.drivers.notify import Event, notify
from autotune.pilot.actions import Abilities, Action, config_key, plain_note
from autotune.pilot.pilot import Pilot
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import FORMAT, Record, RunResult, versions
from trainer.interface import Knobs
from trainer.signals import Signals

_VALIDATIONS = 4


class LogbookState(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    step: int
    seconds: float
    knobs: Knobs
    pilot: dict[str, Any]
    curve: list[dict[str, bool | int | float]]


class Logbook:
    """Without a `state` to go on from, it starts the folder's records afresh."""

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        abilities: Abilities,
        knobs: Knobs,
        state: LogbookState | None,
    ) -> None:
        self._config, self._folder = config, folder
        self.acts = config.watchdog.mode in ("auto", "table")
        self.pilot = Pilot(config.watchdog, abilities)
        self.step = state.step if state else 0
        self.knobs = state.knobs if state else knobs
        self.stop_reason: str | None = None
        self._stop_onset: int | None = None
        self.written: deque[Signals] = deque()
        """Records in the folder that the driver has not taken yet."""
        records = [Signals(**row) for row in state.curve] if state else []  # type: ignore[arg-type]
        self.curve = Curve(config.watchdog, config.outside.score, records)
        self._held: Signals | None = None
        self._recorded = state.step if state else -1
        self._began = time.monotonic() - (state.seconds if state else 0)
        if state:
            self.pilot.load_state_dict(state.pilot)
        folder.cut_back(self._recorded)

    def observe(self, signals: Signals, restore_points: Sequence[int]) -> list[Action]:
        """Record `signals` and the pilot's answer. A rollback's restoring is the driver's."""
        self.add(signals)
        self.curve.add(signals)
        return self.perform(self.pilot.observe(signals, self.knobs, restore_points))

    def add(self, signals: Signals) -> None:
        """Hold a record until `flush`, as its validation may follow on a line of its own."""
        held = self._held
        if held is not None and held.step == signals.step:
            self._held = replace(held, **_measured(signals))  # type: ignore[arg-type]
        elif signals.step > self._recorded:
            self.flush()
            self._held, self.step = signals, signals.step

    def flush(self) -> None:
        signals, self._held = self._held, None
        if signals is None:
            return
        every = self._config.eval.every_steps or max(self._config.steps // _VALIDATIONS, 1)
        due = signals.step // every > max(self._recorded, 0) // every
        if not self.curve.validates:
            signals = replace(signals, score=None)
        if signals.score is not None or (due and not self.curve.validates):
            standing = self.curve.standing()
            score = signals.score if self.curve.validates else standing.score
            signals = replace(signals, score=score, healthy=not standing.problems)
        self._folder.append_metrics(signals)
        self._recorded = signals.step
        self.written.append(signals)

    def perform(self, actions: Iterable[Action]) -> list[Action]:
        performed = []
        for action in actions:
            performed.append(action)
            incident = action.incident
            self.knobs = action.apply(self.knobs)
            self._folder.append_incident(incident)
            if incident.action == "rollback":
                self.curve = self.curve.until(action.restore_to or 0)
                if self._held and self._held.score is not None:
                    # Pruning compares the policies that runs go on with, not discarded ones.
                    self._held = replace(self._held, score=self.curve.standing().score)
                self._tell("rollback", incident.message)
            elif incident.action == "stop":
                self.stop_reason, self._stop_onset = incident.message, incident.onset_step
                self._tell("stop", incident.message)
        return performed

    def rewind(self, step: int) -> None:
        """Forget the records after `step`, when they were lost to a crash and not to a verdict."""
        self.curve = self.curve.until(step)
        self.pilot.forget_after(step)

    def note(self, rule: str, seen: str) -> None:
        self._folder.append_incident(plain_note(rule, self.step, seen))

    def state(self) -> LogbookState:
        self.flush()
        return LogbookState(
            step=self.step,
            seconds=time.monotonic() - self._began,
            knobs=self.knobs,
            pilot=self.pilot.state_dict(),
            curve=[_measured(signals) for signals in self.curve.records],
        )

    def choose(self, restore_points: Sequence[int]) -> int | None:
        """The restore point to return in place of the last policy, if that one is not healthy."""
        self.flush()
        if not self.acts:
            return None
        if self.stop_reason is None:
            self.perform(self.pilot.conclude(self.step))
        last = self.curve.standing()
        if not last.problems and not self.stop_reason:
            return None
        harm = min(last.onset_step or self.step, self._stop_onset or self.step)
        for point in sorted((point for point in restore_points if point < harm), reverse=True):
            earlier = self.curve.until(point)
            if not earlier.standing().problems:
                why = last.problems[0] if last.problems else "the watchdog stopped the run"
                self.note("returned_model", f"{why}; returned the model of step {point}")
                self.curve = earlier
                return point
        return None

    def conclude(
        self, returned_step: int | None, *, pruned: str | None = None, failure: str | None = None
    ) -> RunResult:
        self.flush()
        reason = failure or pruned or self.stop_reason
        standing = self.curve.standing()
        if not reason and standing.score is None and self._config.outside.score == "auto":
            # By default verl validates before it trains, and never again.
            self.curve = Curve(self._config.watchdog, "reward", self.curve.records)
            standing = self.curve.standing()
        # `table` stops on thresholds of its own, which no detector need agree with.
        stopped = [self.stop_reason] if self.stop_reason and returned_step is None else []
        problems = standing.problems or stopped
        if standing.score is not None and not self.curve.validates:
            self.note("score", "the score is recent training reward, not a validation")
        result = RunResult(
            status="failed" if failure else "stopped" if reason else "completed",
            reason=reason,
            healthy=not problems and not failure,
            problems=problems,
            kl=standing.kl,
            initial_score=standing.initial_score,
            score=standing.score,
            score_error=standing.score_error,
            steps=self.step,
            returned_step=self.step if returned_step is None else returned_step,
            interventions=self.pilot.interventions,
            settled={
                config_key(self._config, key): value
                for key, value in self.pilot.settled(self.knobs).items()
            },
            seconds=time.monotonic() - self._began,
            versions=versions(),
        )
        if result.status == "stopped" and pruned:
            result = result.model_copy(update={"outcome": "pruned"})
        if not pruned:
            state = "healthy" if result.healthy else "not healthy"
            ending = f"The run {result.status} after {self.step} steps, {state}. {reason or ''}"
            self._tell("end", ending.strip())
        self._folder.write_result(result)
        return result

    def _tell(self, event: Literal["rollback", "stop", "end"], text: str) -> None:
        news = Event(event, str(self._folder.path), self.step, text)
        for failure in notify(self._config.notify, news):
            self.note("notify", failure)


def _measured(signals: Signals) -> dict[str, bool | int | float]:
    return {name: value for name, value in asdict(signals).items() if value is not None}
