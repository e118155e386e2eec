"""One call of TRL's `train()` under the supervisor."""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from autotune.config.run_config import RunConfig
from autotune.drivers.logged import LoggedRun, LoggedState
from autotune.drivers.snapshots import Snapshots
from autotune.drivers.supervisor import stands
from autotune.drivers.trl.controls import ProbedBatch, TrlControls
from autotune.logs.keys import KeyMap
from autotune.pilot.actions import Abilities, Action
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
        if config.actor.lr == "auto" and not controls.can_tune_lr:
            raise InputError(
                "`actor.lr: auto` needs torch's Adam or AdamW with one of transformers' schedules, "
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
        if controls.sharded:
            return
        guards = supervisor.pilot.guards and "lr" in controls.adjustable
        self._probe = controls.probe() if guards else None
        if supervisor.acts:
            guarded = bool(self._probe)
            self._snapshots.before_update(self._state.step, self._step_seconds, guarded=guarded)
            if controls.drop_broken_gradients():
                seen = "the gradient was not finite, so the update was skipped"
                supervisor.note("non_finite", seen)
        if supervisor.pilot.tunes_lr:
            gradient = self._of_fresh_batch(controls.gradient_signals(self._state.step))
            entropy = controls.entropy(self._probe) if self._probe else None
            self._gradient = replace(gradient, entropy=entropy)

    def after_update(self) -> None:
        """Judge the step's size, and take it again at a lower rate for as long as it is undone."""
        controls = self._controls
        while True:
            self.log.flush()
            self._state.step += 1
            while self.supervisor.tries_again(self._measure(), self._trainer.state.max_steps):
                controls.step_again()
            actions = self.supervisor.guard(self._attempt, controls.knobs)
            self._stands = stands(actions)
            self._follow(actions)
            if not any(action.kind == "undo" for action in actions):
                return
            self.log.add(replace(self._attempt, policy_step=controls.policy_step))
            controls.step_again()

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
            signals = replace(signals, agreement=attempt.agreement)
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

    def _of_fresh_batch(self, gradient: Signals) -> Signals:
        """Rollouts that an earlier step has learned from are no test of that step."""
        if not self._responses:
            return replace(gradient, agreement=None)
        groups = {one.group for one in self._responses}
        taught = {one.group for one in self._responses if one.advantage}
        return replace(gradient, no_signal_groups=1 - len(taught) / len(groups))

    def _follow(self, actions: Iterable[Action]) -> None:
        for action in actions:
            if action.kind == "rollback":
                self._controls.forget_rollouts()
            if action.incident.severity != "note" and self._trainer.is_world_process_zero():
                _log.warning("autotune: step %d: %s", self._state.step, action.incident.message)
