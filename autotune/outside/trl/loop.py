"""One call of TRL's `train()` under the supervisor."""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from autotune.config.run_config import RunConfig
from autotune.outside.logged import LoggedRun, LoggedState
from autotune.outside.logs.keys import KeyMap
from autotune.outside.trl.controls import ProbedBatch, TrlControls
from autotune.pilot.actions import Abilities, Action
from autotune.run.snapshots import Snapshots
from autotune.run.supervisor import is_retried, stands
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.errors import InputError
from trainer.interface import TrainingResponse
from trainer.signals import Signals

_log = logging.getLogger(__name__)


class TrlLoop:
    def __init__(
        self, trainer: Any, config: RunConfig, folder: RunFolder, saved: LoggedState | None
    ) -> None:
        self._trainer = trainer
        controls = self._controls = TrlControls(trainer)
        if config.actor.lr == "auto" and (controls.sharded or "lr" not in controls.adjustable):
            raise InputError(
                "`actor.lr: auto` needs one of transformers' schedules, "
                "and neither FSDP nor DeepSpeed; otherwise set the trainer's `learning_rate`"
            )
        snapshots = self._snapshots = Snapshots(
            controls, folder.checkpoints, config.watchdog, controls.of_first_process
        )
        whole = not controls.sharded
        abilities = Abilities(controls.adjustable, whole, undo=whole and snapshots.can_undo)
        self.log = LoggedRun(config, folder, abilities, controls, snapshots, saved, config.steps)
        self.supervisor, self._state = self.log.supervisor, self.log.supervisor.state
        if whole and snapshots.shortage:
            self.supervisor.note("snapshots", snapshots.shortage)
        records = self.log.curve.records
        controls.policy_step = (records and records[-1].policy_step) or trainer.state.global_step
        self._keys = KeyMap()
        self._probe: ProbedBatch | None = None
        self._attempt = self._gradient = Signals(self._state.step)
        self._stands = True
        self._responses: list[TrainingResponse] = []
        self._began, self._step_seconds = time.perf_counter(), 0.0
        folder.checkpoints.remove()

    def before_update(self) -> None:
        supervisor, controls = self.supervisor, self._controls
        self._responses = controls.new_responses()
        guards = supervisor.pilot.guards and "lr" in controls.adjustable and not controls.sharded
        self._probe = controls.probe() if guards else None
        if supervisor.acts and not controls.sharded:
            guarded = bool(self._probe)
            self._snapshots.before_update(self._state.step, self._step_seconds, guarded=guarded)
            if controls.drop_broken_gradients():
                seen = "the gradient was not finite, so the update was skipped"
                supervisor.note("non_finite", seen)
        self.log.flush()
        supervisor.pace(self._trainer.state.max_steps)
        self._gradient = self._with_groups(controls.gradient_signals(self._probe))

    def after_update(self) -> None:
        """Judge the step's size, and take it again at another rate for as long as it is undone."""
        controls = self._controls
        while is_retried(actions := self.supervisor.guard(self._measure(), controls.knobs)):
            controls.step_again()
        self._stands = stands(actions)
        self._follow(actions)

    def logged(self, logs: Mapping[str, object]) -> None:
        signals, attempt = self._keys.signals(logs, self._state.step), self._attempt
        if signals is None or "train_runtime" in logs:
            return
        signals = replace(signals, policy_step=self._controls.policy_step)
        validates = any(key.startswith("eval_") for key in logs)
        if not validates:
            now = time.perf_counter()
            self._step_seconds = self._controls.of_first_process(now - self._began)
            self._began = now
            signals = replace(signals, step_seconds=self._step_seconds, update_kl=attempt.update_kl)
            signals = replace(signals, lr=attempt.lr, kl_coef=attempt.kl_coef)
        if (self._stands or validates) and not self._state.reason:
            self._follow(self.log.observe(signals))
        else:
            self.log.add(signals)
        if not validates:
            self.supervisor.rollouts.record(self._state.step, self._responses)
            self._follow(
                self.supervisor.steer(
                    self._controls.of_first_process(self.supervisor.requests.pending())
                )
            )
        self.log.written.clear()

    def finish(self) -> RunResult:
        """Leave the trainer holding the returned model."""
        self.log.flush()
        last = self._state.weights_step
        result = self.supervisor.finish(None)
        if self._state.weights_step != last:
            said = "autotune: the last model was not healthy; restored step %s"
            _log.warning(said, result.returned_step)
        if self._state.weights_step != self._state.step:
            self._controls.update_engine()
        self.supervisor.folder.checkpoints.remove()
        return result

    def _measure(self) -> Signals:
        """Take in the update that the optimizer has just made."""
        controls = self._controls
        controls.policy_step += 1
        self._attempt = replace(
            self._gradient,
            step=self._state.step,
            policy_step=controls.policy_step,
            update_kl=controls.update_kl(self._probe) if self._probe else None,
            lr=controls.scheduled_lr,
            kl_coef=controls.knobs.kl_coef,
        )
        return self._attempt

    def _with_groups(self, gradient: Signals) -> Signals:
        if not self._responses:  # They are an earlier step's.
            return gradient
        groups = {one.group for one in self._responses}
        taught = {one.group for one in self._responses if one.advantage}
        return replace(gradient, no_signal_groups=1 - len(taught) / len(groups))

    def _follow(self, actions: Iterable[Action]) -> None:
        for action in actions:
            if action.kind == "rollback":
                self._controls.forget_rollouts()
            if action.incident.severity != "note" and self._trainer.is_world_process_zero():
                _log.warning("autotune: step %d: %s", self._state.step, action.incident.message)
