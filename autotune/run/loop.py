"""Our own training loop: one guarded step at a time, all of it recorded."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from autotune.config.changes import changed_knobs
from autotune.config.run_config import RunConfig
from autotune.judge import drift, health
from autotune.pilot.actions import CONFIG_KEYS, Abilities, Action, act, note
from autotune.pilot.pilot import migrated
from autotune.run.gate import INVALID, Gate, GateState
from autotune.run.snapshots import Snapshots
from autotune.run.supervisor import Supervisor, finite, finite_values, is_retried, stands
from autotune.run.validation import Validator
from autotune.store.checkpoints import Checkpoint
from autotune.store.ownership import write_folder
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import HeldOut, Moment, RunResult
from autotune.watchdog.verdict import Verdict
from trainer.footprint import GB
from trainer.interface import Evaluation, Learner, TrainingResponse
from trainer.knobs import Knobs
from trainer.signals import Signals

_DRIFT_STEPS, _DRIFT_AIM = 4, 0.85
"""With a learned reward, forgetting is measured this often, and the run comes to rest at that share
of its limits."""
_NOTICE_AGAIN_STEPS = 10


class TrainingLoop:
    """Starts from the folder's checkpoint, or from nothing. It lives as long as its learner."""

    def __init__(self, learner: Learner[Any, Any], config: RunConfig, folder: RunFolder) -> None:
        self.learner, self._config, self._folder = learner, config, folder
        self._responses: tuple[TrainingResponse, ...] = ()
        self._step_seconds = 0.0
        self._saves = 0
        self._limits = config.watchdog.health
        began = time.monotonic()
        checkpoint = folder.checkpoints.read()
        folder.cut_back(checkpoint.step if checkpoint else -1)
        folder.checkpoints.sweep()
        start = checkpoint.initial if checkpoint else learner.evaluate("val")
        initial_test = checkpoint.initial_test if checkpoint else learner.evaluate("test")
        snapshots = self._snapshots = Snapshots(learner, folder.checkpoints, config.watchdog)
        self._gate = Gate(learner, config.watchdog.gate.max_steps)
        self._validator = Validator(learner, snapshots, self._gate, config, start, initial_test)
        knobs = frozenset(CONFIG_KEYS)
        abilities = Abilities(knobs, rollback=True, undo=snapshots.can_undo, compare=True)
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

    def advance(self) -> Signals:
        began, supervisor = time.perf_counter(), self.supervisor
        self._follow_schedule()
        if supervisor.acts:
            self._snapshots.before_update(self.step, self._step_seconds, guarded=self._pilot.guards)
        supervisor.pace(self.learner.total_steps)
        signals, kept = self._attempt()
        self._step_seconds = time.perf_counter() - began
        signals = self._validated(replace(signals, step_seconds=self._step_seconds))
        if kept:
            signals = self._observe(signals)
        if signals.score is not None and self._config.watchdog.mode != "off":
            self._validator.remember(self.step)
        supervisor.rollouts.record(self.step, self._responses)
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
            pilot=self._pilot.state_dict() | {"gate": self._gate.state.model_dump()},
            snapshots=self._snapshots.restore_points if snapshots else [],
            snapshot_every_steps=self._snapshots.every_steps,
            initial=self._validator.start,
            initial_test=self._validator.initial_test,
            best=self._validator.best,
        )
        self._folder.checkpoints.write(checkpoint, self.learner.save)

    def finish(self, pruned: str | None, *, keep: bool = False) -> RunResult:
        """With `keep`, the snapshots on disk are left for `keep_for_later`."""
        if not self._validation_due:
            self._validate()
        initial_test_score = finite(self._validator.initial_test.score)
        result = self.supervisor.finish(pruned, self._test_and_save, initial_test_score)
        self._folder.checkpoints.remove(self._snapshots.restore_points if keep else ())
        return result

    def keep_for_later(self, knobs: Knobs) -> None:
        """After `finish`: save the returned model's state, with the last `knobs`, if it fits."""
        copies = self._config.checkpoint.keep_gb * GB / self.learner.snapshot_bytes
        if copies < 1:
            self._folder.checkpoints.remove()
            return
        point, self._state.reason = self._state.weights_step, None
        if point < self.step and point in self._snapshots.restore_points:
            self.supervisor.go_back(point)
            self._pilot.forget_after(point)
        self.learner.set_knobs(knobs)
        self._snapshots.drop_spares()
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
        self._record(self._with_drift(signals))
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
        self._gate.state = GateState(**migrated(checkpoint.pilot)["gate"])
        self._validator.pin(checkpoint.best)

    def _follow_schedule(self) -> None:
        knobs = self.learner.knobs
        wanted = changed_knobs(self._config.changes, self.step, knobs)
        if wanted is not knobs:
            self.learner.set_knobs(wanted)
            moved = (name for name in CONFIG_KEYS if getattr(wanted, name) != getattr(knobs, name))
            self._pilot.reconfigure({name: getattr(wanted, name) for name in moved})

    def _attempt(self) -> tuple[Signals, bool]:
        """Take one step. Also says whether it stands, and so is the watchdog's to see."""
        learner, watchdog = self.learner, self._config.watchdog
        rollouts = learner.collect()
        batch = replace(learner.inspect(rollouts), step=self.step)
        if watchdog.mode == "auto" and watchdog.gate.max_steps:
            self._heed(self._gate.screen, batch, rollouts)
            if self._gate.pauses:
                self._responses = learner.responses(rollouts)
                return replace(batch, update_kl=0.0), self._state.reason is None
        while True:
            knobs = learner.knobs
            stop_kl = self._pilot.stop_kl(batch, knobs)
            signals = learner.update(rollouts, measure_kl=True, stop_kl=stop_kl)
            signals, self._responses = replace(signals, step=self.step), learner.responses(rollouts)
            if not is_retried(actions := self.supervisor.guard(signals, knobs)):
                return signals, stands(actions)

    def _heed(self, ask: Callable[..., list[Action]], *arguments: object) -> None:
        """Every mode's scores rest on what the gate finds, though only `auto` acts on it."""
        before = self._gate.state.model_copy()
        actions, after = ask(*arguments), self._gate.state
        if self._pilot.judges:
            self.supervisor.perform(self._pilot.issue(actions, self.learner.knobs))
        if after.changes > before.changes:
            self._validator.rebase()
            self._pilot.watchdog.forget_rewards()
        if after.changes > before.changes or (before.suspicion and not after.suspicion):
            self._validator.forget()

    def _observe(self, signals: Signals) -> Signals:
        supervisor, validator = self.supervisor, self._validator

        def compare(worried: bool) -> Verdict | None:
            # An extra validation calls the reward, and `observe` does nothing that `off` does not.
            asked = supervisor.acts and (worried or self._has_overrun(signals))
            if not self._pilot.judges or not (asked or signals.score is not None):
                return None
            if signals.score is None:
                self._validate()
            return validator.setback(self.step)

        seen = signals = self._with_drift(signals)
        if self._gate.state.suspicion:
            seen = replace(seen, reward=None, reward_variance=None, no_signal_groups=None)
        if signals.score is not None and not math.isfinite(signals.score):
            seen = replace(seen, score=None, score_error=None)
        actions = supervisor.observe(seen, compare)
        rules = {action.incident.rule for action in actions}
        if "kl_variance" in rules and not self.learner.reference_intact():
            words = "the frozen reference's weights have changed, so every KL is wrong"
            alarm = Verdict("reference_changed", self.step, "alarm", words)
            supervisor.perform([act(alarm, "stop", "stopped") if supervisor.acts else note(alarm)])
        # Pruning compares the policies that runs go on with, not ones that they have discarded.
        return signals if stands(actions) else self._validated(signals)

    def _with_drift(self, signals: Signals) -> Signals:
        """With a learned reward, measure forgetting, which takes one pass over a page of text."""
        if not (self._validator.learned_reward and self._pilot.judges) or self.step % _DRIFT_STEPS:
            return signals
        if signals.forgetting is None and (before := self._validator.start.general_perplexity):
            signals = replace(signals, forgetting=(self.learner.general_perplexity() or 0) / before)
        self._pilot.limit_drift(_DRIFT_AIM * self._cost(signals).allowed_kl(self._limits))
        return signals

    def _has_overrun(self, signals: Signals) -> bool:
        measured = self._validator.learned_reward and self.step % _DRIFT_STEPS == 0
        return measured and self._cost(signals).excess(self._limits) is not None

    def _cost(self, signals: Signals) -> drift.Cost:
        tokens = signals.response_tokens or fmean(self._validator.start.lengths)
        return drift.Cost(signals.forgetting, signals.kl or 0.0, tokens)

    def _validate(self) -> Evaluation:
        self._heed(self._gate.vouch, self.step, self._validator.current(self.step))
        return self._validator.current(self.step)

    @property
    def _validation_due(self) -> bool:
        total = self.learner.total_steps
        return self.step % self.supervisor.validation_steps(total) == 0 or self.step == total

    def _validated(self, signals: Signals, *, force: bool = False) -> Signals:
        if not (force or self._validation_due):
            return signals
        policy = self._validate()
        return replace(
            signals,
            score=policy.score,
            score_error=policy.score_error,
            monitor_score=health.monitor_score(policy),
            perplexity=policy.perplexity,
            named={**signals.named, **policy.named},
            forgetting=drift.forgetting(policy, self._validator.start),
            unscored=policy.unscored,
            healthy=self._validator.healthy(self.step),
        )

    def _record(self, signals: Signals) -> Signals:
        for notice in self.learner.take_notices():
            # A reward that keeps failing is noted now and then.
            if notice.rule != INVALID or self._pilot.is_news(
                "notice", self.step, _NOTICE_AGAIN_STEPS
            ):
                self.supervisor.note(notice.rule, notice.message.rstrip("."))
        if signals.score is not None:
            self._record_held_out("validation", self._validator.current(self.step))
        self._folder.append_metrics(signals)
        return signals

    def _record_held_out(self, moment: Moment, policy: Evaluation) -> None:
        self._folder.append_held_out(HeldOut.of(self.step, moment, policy))

    def _test_and_save(self, step: int) -> dict[str, Any]:
        config, validator = self._config, self._validator
        self._record_held_out("returned", returned := validator.current(self.step))
        test = validator.evaluate("test")
        self._gate.vouch(self.step, test)
        test = health.unmeasured(test) if test.unscored > 1 / 2 else validator.believed(test)
        self._record_held_out("test", test)
        if config.checkpoint.save_model:
            write_folder(self._folder.model_path, self.learner.save_model)
        gain = validator.gain(returned, test) | {"test_unscored": test.unscored}
        score, error = finite(test.score), finite(test.score_error)
        named = finite_values(test.named)
        return {"test_score": score, "test_score_error": error, "test_named": named, **gain}
