"""One call of TRL's `train()` under the pilot."""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from autotune.config.run_config import RunConfig
from autotune.drivers.command.logbook import Logbook, LogbookState
from autotune.drivers.snapshots import GB, Ladder
from autotune.drivers.trl.controls import Probe, Snapshot, TrlControls
from autotune.logs.keys import KeyMap
from autotune.pilot.actions import Abilities, Action
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.interface import Learner
from trainer.signals import Signals

_log = logging.getLogger(__name__)


class TrlFlight:
    def __init__(
        self, trainer: Any, config: RunConfig, folder: RunFolder, state: LogbookState | None
    ) -> None:
        self._trainer, self._folder = trainer, folder
        controls = self._controls = TrlControls(trainer)
        guard = config.watchdog.guard
        affordable = guard.form == "auto" and controls.snapshot_bytes <= guard.max_copy_gb * GB
        self._copies = not controls.sharded and (affordable or guard.form == "undo")
        abilities = Abilities(controls.adjustable, not controls.sharded, self._copies)
        book = self.book = Logbook(config, folder, abilities, controls.knobs, state)
        controls.set_knobs(book.knobs)
        # The ladder uses only a learner's snapshot methods, which the controls have.
        learner = cast(Learner[Any, Any], controls)
        self._ladder = Ladder(learner, folder.checkpoints, config.watchdog.snapshots)
        self._keys = KeyMap()
        self._step = book.step
        last = book.curve.records[-1].policy_step if book.curve.records else None
        self._policy_step = last or trainer.state.global_step
        self._policy_steps: dict[int, int] = {}
        """At each snapshot."""
        self._before: Snapshot | None = None
        self._probe: Probe | None = None
        self._attempt = Signals(self._step)
        self._stands = True
        self._began = time.perf_counter()
        self._step_seconds = 0.0
        folder.checkpoints.remove()

    def before_update(self) -> None:
        book, controls = self.book, self._controls
        if controls.sharded:
            return
        guards = book.pilot.guards and "lr" in controls.adjustable
        self._probe = controls.probe() if guards else None
        if book.acts:
            self._before = None  # dropped first, so that its memory can be used again
            self._before = controls.snapshot() if self._copies and self._probe else None
            # The clock differs between processes, and they must all keep the same snapshots.
            alone = self._trainer.accelerator.num_processes == 1
            self._ladder.offer(self._step, self._step_seconds if alone else 0, self._before)
            self._policy_steps[self._step] = self._policy_step
            if controls.drop_broken_gradients():
                book.note("non_finite", "the gradient was not finite, so the update was skipped")

    def after_update(self) -> None:
        """Judge the step's size, and take it again at a lower rate for as long as it is undone."""
        book, controls = self.book, self._controls
        while True:
            self._step += 1
            self._policy_step += 1
            moved = controls.update_kl(self._probe) if self._probe else None
            self._attempt = Signals(
                self._step, update_kl=moved, lr=controls.scheduled_lr, kl_coef=book.knobs.kl_coef
            )
            actions = book.perform(book.pilot.guard(self._attempt, book.knobs, self._ladder.steps))
            self._stands = all(action.kind in ("note", "adjust") for action in actions)
            self._apply(actions)
            self._attempt = replace(self._attempt, policy_step=self._policy_step)
            if not any(action.kind == "undo" for action in actions):
                return
            book.add(self._attempt)
            controls.step_again()

    def logged(self, logs: Mapping[str, object]) -> None:
        book, attempt = self.book, self._attempt
        signals = self._keys.signals(logs, self._step)
        if signals is None or "train_runtime" in logs:
            return
        signals = replace(signals, policy_step=self._policy_step)
        validates = any(key.startswith("eval_") for key in logs)
        if not validates:
            now = time.perf_counter()
            self._step_seconds, self._began = now - self._began, now
            signals = replace(
                signals,
                update_kl=attempt.update_kl,
                lr=attempt.lr,
                kl_coef=attempt.kl_coef,
                step_seconds=self._step_seconds,
            )
        if (self._stands or validates) and not book.stop_reason:
            self._apply(book.observe(signals, self._ladder.steps))
        else:
            book.add(signals)
        book.written.clear()

    def land(self) -> RunResult:
        """Leave the trainer holding the returned model."""
        returned = self.book.choose(self._ladder.steps)
        if returned is not None:
            self._ladder.restore(returned)
            _log.warning("autotune: the last model was not healthy; restored step %d", returned)
        self._folder.checkpoints.remove()
        return self.book.conclude(returned)

    def _apply(self, actions: Iterable[Action]) -> None:
        for action in actions:
            if action.kind == "rollback" and action.restore_to is not None:
                self._ladder.restore(action.restore_to)
                self._ladder.drop_after(action.restore_to)
                self._controls.forget_rollouts()
                self._policy_step = self._policy_steps[action.restore_to]
            elif action.restore_to is not None and self._before is not None:
                self._controls.restore(self._before)
                self._policy_step -= 1
            if action.incident.severity != "note" and self._trainer.is_world_process_zero():
                _log.warning("autotune: step %d: %s", self._step, action.incident.message)
        self._controls.set_knobs(self.book.knobs)
