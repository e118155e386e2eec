"""Performs the pilot's actions, has the returned model chosen, and writes the result."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from autotune.config.run_config import RunConfig
from autotune.judge import learned
from autotune.pilot.actions import CONFIG_KEYS, Abilities, Action, config_key, plain_note
from autotune.pilot.lr_schedule import found_schedule
from autotune.pilot.pilot import Pilot
from autotune.report.advice import advice_for
from autotune.report.answer.model import headline
from autotune.run.notify import Event, Notification, notify
from autotune.run.protocols import Judge, Restorer, RunState, Tunable
from autotune.run.rollouts import RolloutLog
from autotune.run.steering import STOP, Requests
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Outcome, RunResult, SampleSet, Steering, versions
from autotune.watchdog.verdict import Verdict
from trainer.knobs import Knobs
from trainer.signals import Signals
from trainer.step.settings import fallback_keys

_VALIDATIONS = 4


class Supervisor:
    """A trainer's loop calls `pace` and `guard` around an update, then `observe`, and `finish`."""

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        abilities: Abilities,
        trainer: Tunable,
        restorer: Restorer,
        judge: Judge,
    ) -> None:
        self.config, self.folder, self.trainer = config, folder, trainer
        self._restorer, self._judge = restorer, judge
        self.pilot = Pilot(config.watchdog, abilities, auto_lr=config.actor.lr == "auto")
        self.acts = config.watchdog.mode in ("auto", "table")
        self.state = RunState()
        self.requests, self.rollouts = Requests(folder), RolloutLog(folder)
        self._able = abilities.knobs
        self.began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def resume(self, step: int, seconds: float, pilot: dict[str, Any]) -> None:
        self.state.step, self.began = step, self.began - seconds
        self.pilot.load_state_dict(pilot)

    def validation_steps(self, total_steps: int) -> int:
        return self.config.eval.every_steps or max(total_steps // _VALIDATIONS, 1)

    def pace(self, total_steps: int) -> None:
        """Begin the next step, and set its learning rate."""
        self.state.step += 1
        self.perform(self.pilot.before_step(self.state.step, total_steps, self.trainer.knobs))

    def guard(self, signals: Signals, knobs: Knobs) -> list[Action]:
        """Judge an update's size, given the knobs before it. Never `observe` one taken back."""
        actions = self.pilot.after_update(signals, knobs, self._restorer.restore_points)
        if stands(actions):
            self.state.weights_step = signals.step
        return self.perform(actions)

    def observe(
        self, signals: Signals, compare: Callable[[bool], Verdict | None] = lambda worried: None
    ) -> list[Action]:
        """`compare` is told whether a detector has spoken, and gives any reason to go back."""
        pilot, knobs = self.pilot, self.trainer.knobs
        verdicts = pilot.watch(signals, knobs)
        setback = compare(any(verdict.severity != "note" for verdict in verdicts))
        return self.perform(pilot.respond(verdicts, knobs, self._restorer.restore_points, setback))

    def steer(self, requests: Iterable[Steering]) -> list[Action]:
        """Meet the user's pending requests, between two steps."""
        actions: list[Action] = []
        for request in requests:
            if self.state.reason:
                break
            if earlier := self.requests.answer_to(request):
                self.end("cancelled", earlier.message)
                break
            action = self.requests.meet(request, self.state.step, self.trainer.knobs, self._able)
            self.pilot.reconfigure(action.changes)
            actions += self.perform([action])
        return actions

    def perform(self, actions: list[Action]) -> list[Action]:
        state = self.state
        for action in actions:
            incident, point = action.incident, action.restore_to
            if action.kind == "rollback" and point is not None:
                self.record_samples("before_rollback")
                self.go_back(point)
            elif point is not None:
                self._restorer.go_back(point, undo=True)
            if action.changes:
                self.trainer.set_knobs(action.apply(self.trainer.knobs))
            if action.routine:
                continue
            self.folder.append_incident(incident)
            self.rollouts.mark(incident)
            if action.kind == "stop":
                self.end(
                    "cancelled" if incident.rule == STOP else "stopped",
                    incident.message,
                    incident.onset_step,
                )
            if incident.action in ("rollback", "stop"):
                _tell(self.config, self.folder, incident.action, state.step, incident.message)
        return actions

    def go_back(self, point: int) -> None:
        self._restorer.go_back(point)
        self._judge.rewind(self.state.step, point)
        self.state.weights_step = point

    def note(self, rule: str, seen: str) -> None:
        self.folder.append_incident(plain_note(rule, self.state.step, seen))

    def record_samples(self, moment: Literal["start", "before_rollback", "end"]) -> None:
        step = self.state.step
        if samples := list(self._judge.samples(step)):
            self.folder.append_samples(SampleSet(step=step, moment=moment, samples=samples))

    def end(self, outcome: Outcome, reason: str, onset_step: int | None = None) -> None:
        """Have the run end early."""
        self.state.outcome, self.state.reason, self.state.onset_step = outcome, reason, onset_step

    def finish(
        self,
        pruned: str | None,
        keep: Callable[[int], Mapping[str, object]] = lambda step: {},
        initial_test_score: float | None = None,
    ) -> RunResult:
        """Write the result. `keep` saves the returned step's model, and gives its test figures.

        The result of a run that was pruned or failed describes its last policy, which is not kept.
        """
        config, state = self.config, self.state
        if pruned and state.outcome != "failed":
            self.end("pruned", pruned)
        # Choosing restores an earlier snapshot, and its knobs with it.
        moved = {CONFIG_KEYS[name]: value for name, value in self.requests.values.items()}
        moved |= self.pilot.settled(self.trainer.knobs)
        if self.pilot.tunes_lr:
            moved.pop("actor.lr", None)
            moved |= found_schedule(self.folder.read_metrics(), self.folder.read_incidents())
        settled = {config_key(config, key): value for key, value in moved.items()}
        settled |= fallback_keys(config, self.trainer.knobs)
        kept = state.outcome not in ("pruned", "failed")
        if kept and self.acts and (choice := self._judge.choose(state)):
            state.weights_step, why = choice
            which = f"the one from step {choice[0]}" if choice[0] else "only the starting model"
            self.note("returned_model", f"at the end, {why}; returned {which}")
        returned = state.weights_step if kept else state.step
        policy, reason = self._judge.assess(state), state.reason
        self.record_samples("end")
        if policy.score is not None and not policy.validated:
            self.note("score", "the score is recent training reward, not a validation")
        if kept and returned == 0:
            reason = f"{reason or ''} The returned model is only the starting one.".strip()
        figures = ("kl", "forgetting", "initial_score", "score", "score_error")
        ending = {
            "status": state.outcome if state.outcome in ("completed", "failed") else "stopped",
            "outcome": state.outcome,
            "reason": reason,
            "healthy": not policy.problems and state.outcome != "failed",
            **{name: finite(getattr(policy, name)) for name in figures},
            "initial_named": finite_values(policy.initial_named),
            "named": finite_values(policy.named),
            "initial_test_score": initial_test_score,
            "steps": state.step,
            "returned_step": returned,
            "interventions": self.pilot.memory.interventions,
            "settled": settled,
        }
        result = RunResult.model_validate(dict(policy) | ending)
        if kept:
            result = result.model_copy(update=keep(returned))
            result = learned.concluded(result, config, metrics := self.folder.read_metrics())
            advice = advice_for(result, config, metrics, self.folder.read_incidents())
            result = result.model_copy(update={"advice": advice})
        result = result.model_copy(update={"seconds": self.seconds})
        return write_result(config, self.folder, result)


def stands(actions: list[Action]) -> bool:
    """Whether the update that the guard answered with `actions` is kept."""
    return all(action.restore_to is None and action.kind != "stop" for action in actions)


def is_retried(actions: list[Action]) -> bool:
    return any(action.kind == "undo" and action.restore_to is not None for action in actions)


def write_result(config: RunConfig, folder: RunFolder, result: RunResult) -> RunResult:
    if result.outcome != "pruned":
        text = f"{headline(result)} {result.reason or '; '.join(result.problems)}"
        _tell(config, folder, "end", result.steps, text.strip())
    result = result.model_copy(update={"versions": versions()})
    folder.write_result(result)
    return result


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def finite_values(named: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in named.items() if math.isfinite(value)}


def _tell(config: RunConfig, folder: RunFolder, event: Event, step: int, text: str) -> None:
    for failure in notify(config.notify, Notification(event, str(folder.path), step, text)):
        folder.append_incident(plain_note("notify", step, failure))
