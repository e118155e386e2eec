"""Our own training loop: one guarded step at a time, all of it recorded."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from autotune.config.changes import changed_knobs
from autotune.config.run_config import RunConfig
from autotune.drivers.snapshots import Snapshots
from autotune.drivers.supervisor import Supervisor, finite, finite_values, stands
from autotune.drivers.validation import Validator
from autotune.pilot import drift, gate, scores
from autotune.pilot.actions import CONFIG_KEYS, Abilities, Action, act, note
from autotune.store.checkpoints import Checkpoint
from autotune.store.ownership import write_folder
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import HeldOut, Moment, RunResult
from autotune.watchdog.verdict import Verdict
from trainer.footprint import GB
from trainer.interface import Evaluation, Learner, TrainingResponse
from trainer.knobs import Knobs
from trainer.signals import Signals

_DRIFT_STEPS = 2
"""With a learned reward, drift is measured this often."""


class TrainingLoop:
    """Starts from the folder's checkpoint, or from nothing. It lives as long as its learner."""

    def __init__(self, learner: Learner[Any, Any], config: RunConfig, folder: RunFolder) -> None:
        self.learner, self._config, self._folder = learner, config, folder
        self._retry: object | None = None
        """The rollouts of a step that was undone."""
        self._responses: tuple[TrainingResponse, ...] = ()
        self._step_seconds = 0.0
        self._saves = 0
        began = time.monotonic()
        checkpoint = folder.checkpoints.read()
        folder.cut_back(checkpoint.step if checkpoint else -1)
        folder.checkpoints.sweep()
        start = checkpoint.initial if checkpoint else learner.evaluate("val")
        initial_test = checkpoint.initial_test if checkpoint else learner.evaluate("test")
        snapshots = self._snapshots = Snapshots(learner, folder.checkpoints, config.watchdog)
        self._validator = Validator(learner, snapshots, config, start, initial_test)
        abilities = Abilities(frozenset(CONFIG_KEYS), rollback=True, undo=snapshots.can_undo)
        self.supervisor = Supervisor(config, folder, abilities, learner, snapshots, self._validator)
        self.supervisor.began = began
        self._pilot, self._state = self.supervisor.pilot, self.supervisor.state
        self._resume(checkpoint) if checkpoint else self._start()

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def over(self) -> bool:
        return self._state.reason is not None or self.step >= self.learner.total_steps

    @property
    def retrying(self) -> bool:
        """Whether rollouts are waiting for another try. A checkpoint cannot hold them."""
        return self._retry is not None and not self.over

    def advance(self) -> Signals:
        began, pilot = time.perf_counter(), self._pilot
        self._follow_schedule()
        if self.supervisor.acts and self._retry is None:
            self._snapshots.before_update(self.step, self._step_seconds, guarded=pilot.guards)
        self._state.step += 1
        signals, kept = self._attempt()
        self._step_seconds = time.perf_counter() - began
        signals = self._validated(replace(signals, step_seconds=self._step_seconds))
        if kept:
            signals = self._observe(signals)
        compares = self._config.watchdog.mode != "off" and not pilot.distrusts_reward
        if signals.score is not None and compares:
            self._validator.remember(self.step)
        self.supervisor.rollouts.record(self.step, self._responses)
        return self._record(replace(signals, policy_step=self.learner.policy_step))

    def checkpoint(self, *, snapshots: bool = True) -> None:
        self._folder.sync()
        if snapshots:
            self._snapshots.save()
        self._saves += 1
        checkpoint = Checkpoint(
            step=self.step,
            weights_step=self._state.weights_step,
            serial=self._saves,
            seconds=self.supervisor.seconds,
            stop_reason=self._state.reason,
            pilot=self._pilot.state_dict(),
            snapshots=self._snapshots.restore_points if snapshots else [],
            snapshot_every_steps=self._snapshots.every_steps,
            initial=self._validator.start,
            initial_test=self._validator.initial_test,
            best=self._validator.best,
        )
        self._folder.checkpoints.write(checkpoint, self.learner.save)

    def finish(self, pruned: str | None) -> RunResult:
        initial_test_score = finite(self._validator.initial_test.score)
        result = self.supervisor.finish(pruned, self._test_and_save, initial_test_score)
        self._folder.checkpoints.remove()
        return result

    def keep_for_later(self, knobs: Knobs) -> None:
        """After `finish`: save the returned model's state, with the last `knobs`, if it fits."""
        copies = self._config.checkpoint.keep_gb * GB / self.learner.snapshot_bytes
        if copies < 1:
            return
        point, self._state.reason = self._state.weights_step, None
        if point < self.step and point in self._snapshots.restore_points:
            self.supervisor.go_back(point)
            self._pilot.forget_after(point)
        self.learner.set_knobs(knobs)
        self.checkpoint(snapshots=copies >= 1 + len(self._snapshots.restore_points))

    def take_over(self, step: int) -> None:
        """Take in that the learner now holds what another run made in `step` steps."""
        self._state.step = self._state.weights_step = step
        policy_step = self.learner.policy_step
        self._record(self._validated(Signals(step, policy_step), force=True))
        if self.supervisor.acts:
            self._snapshots.add(step)
            self._validator.remember(step)
        self.checkpoint()

    def _start(self) -> None:
        signals = self._validated(Signals(step=0, policy_step=0))
        self.supervisor.record_samples("start")
        self.supervisor.observe(signals)
        self._record(signals)
        if shortage := self._snapshots.shortage:
            self.supervisor.note("snapshots", shortage)
        if self.supervisor.acts:
            self._snapshots.add(0)

    def _resume(self, checkpoint: Checkpoint) -> None:
        self.learner.load(self._folder.checkpoints.trainer_path(checkpoint))
        self.supervisor.resume(checkpoint.step, checkpoint.seconds, checkpoint.pilot)
        self._state.weights_step, self._saves = checkpoint.weights_step, checkpoint.serial
        if checkpoint.stop_reason:
            self.supervisor.end("stopped", checkpoint.stop_reason)
        self._snapshots.resume(checkpoint.snapshots, checkpoint.snapshot_every_steps)
        self._validator.pin(checkpoint.best)

    def _follow_schedule(self) -> None:
        knobs = self.learner.knobs
        wanted = changed_knobs(self._config.changes, self.step, knobs)
        if wanted is not knobs:
            self.learner.set_knobs(wanted)
            moved = (name for name in CONFIG_KEYS if getattr(wanted, name) != getattr(knobs, name))
            self._pilot.reconfigure({name: getattr(wanted, name) for name in moved})

    def _attempt(self) -> tuple[Signals, bool]:
        """Try one step. Also says whether it stands, and so is the watchdog's to see."""
        learner, pilot, supervisor = self.learner, self._pilot, self.supervisor
        rollouts, self._retry = self._retry, None
        if rollouts is None:
            rollouts = learner.collect()
            batch = replace(learner.inspect(rollouts), step=self.step)
            rescore = self._validator.rescore if supervisor.acts else None
            extremes = partial(learner.rescore_extremes, rollouts) if supervisor.acts else None
            self._gate(pilot.screen(batch, learner.knobs, rescore, self._validation_due, extremes))
            if pilot.holds:
                self._responses = learner.responses(rollouts)
                return replace(batch, update_kl=0.0), self._state.reason is None
        while True:
            knobs, stop_kl = learner.knobs, pilot.stop_kl(learner.policy_step)
            signals = learner.update(rollouts, measure_kl=True, stop_kl=stop_kl)
            signals = replace(signals, step=self.step)
            if not supervisor.tries_again(signals, learner.total_steps):
                break
        self._responses = learner.responses(rollouts)
        actions = supervisor.guard(signals, knobs)
        if any(action.kind == "undo" for action in actions):
            self._retry = rollouts
        return signals, stands(actions)

    def _gate(self, actions: list[Action]) -> bool:
        """Perform the gate's actions. Says whether they moved the baselines."""
        self.supervisor.perform(actions)
        if moved := self.supervisor.acts and gate.accepts_change(actions):
            self._validator.rebase()
        return moved

    def _observe(self, signals: Signals) -> Signals:
        supervisor, pilot, validator = self.supervisor, self._pilot, self._validator
        rechecks, rescore = supervisor.acts and signals.score is not None, validator.rescore
        seen = signals
        if rechecks and self._gate(pilot.recheck(self.step, self.learner.knobs, rescore)):
            # The batch was scored before the change, and so is not on the new scale.
            seen = self._validated(replace(signals, reward=None, reward_variance=None))
        if validator.learned_reward and self.step % _DRIFT_STEPS == 0 and pilot.judges:
            cost = validator.cost(signals)
            signals = replace(signals, forgetting=cost.forgetting)
            supervisor.perform(pilot.limit_drift(self.step, cost, self.learner.knobs))
        # An extra validation calls the reward, and `observe` must do nothing that `off` does not.
        examines = supervisor.acts or signals.score is not None
        checkup = partial(validator.checkup, self.step, explores=pilot.explores)
        examine = checkup if examines else None
        rules = {action.incident.rule for action in supervisor.observe(seen, examine)}
        if "kl_variance" in rules and not self.learner.reference_intact():
            words = "the frozen reference's weights have changed, so every KL is wrong"
            alarm = Verdict("reference_changed", self.step, "alarm", words)
            supervisor.perform([act(alarm, "stop", "stopped") if supervisor.acts else note(alarm)])
        # Pruning compares the policies that runs go on with, not ones that they have discarded.
        return self._validated(signals)

    @property
    def _validation_due(self) -> bool:
        total = self.learner.total_steps
        return self.step % self.supervisor.validation_steps(total) == 0 or self.step == total

    def _validated(self, signals: Signals, *, force: bool = False) -> Signals:
        if not (force or self._validation_due):
            return signals
        policy = self._validator.current(self.step)
        return replace(
            signals,
            score=policy.score,
            score_error=policy.score_error,
            monitor_score=scores.monitor_score(policy),
            perplexity=policy.perplexity,
            named={**signals.named, **policy.named},
            forgetting=drift.forgetting(policy, self._validator.start),
            unscored=policy.unscored,
            healthy=self._validator.healthy(self.step),
        )

    def _record(self, signals: Signals) -> Signals:
        for notice in self.learner.take_notices():
            self.supervisor.perform(self._pilot.relay(notice, self.step))
        if signals.score is not None:
            self._record_held_out("validation", self._validator.current(self.step))
        self._folder.append_metrics(signals)
        return signals

    def _record_held_out(self, moment: Moment, policy: Evaluation) -> None:
        self._folder.append_held_out(HeldOut.of(self.step, moment, policy))

    def _test_and_save(self, step: int) -> dict[str, Any]:
        config, test = self._config, self.learner.evaluate("test")
        self._record_held_out("returned", self._validator.current(self.step))
        self._record_held_out("test", test)
        if config.checkpoint.save_model:
            write_folder(self._folder.model_path, self.learner.save_model)
        gain = self._validator.gain(self._state, test)
        score, error = finite(test.score), finite(test.score_error)
        named = finite_values(test.named)
        return {"test_score": score, "test_score_error": error, "test_named": named, **gain}
