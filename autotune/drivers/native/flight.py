"""Our own training loop under the pilot: one guarded step at a time, all of it recorded."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from autotune.config.changes import changed_knobs
from autotune.config.run_config import RunConfig
from autotune.drivers.notify import Event, notify
from autotune.drivers.snapshots import GB, Ladder
from autotune.drivers.validation import Examiner
from autotune.pilot import health
from autotune.pilot.actions import CONFIG_KEYS, Abilities, Action, act, note, plain_note
from autotune.pilot.pilot import Pilot
from autotune.store.checkpoints import Checkpoint
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import SampleSet
from autotune.watchdog.verdict import Verdict
from trainer.interface import Learner
from trainer.signals import Signals

_VALIDATIONS = 4


class Flight:
    """Starts from the folder's checkpoint, or from nothing. It lives as long as its learner."""

    def __init__(self, learner: Learner[Any, Any], config: RunConfig, folder: RunFolder) -> None:
        self.learner, self.config, self.folder = learner, config, folder
        watchdog, guard = config.watchdog, config.watchdog.guard
        affordable = guard.form == "auto" and learner.snapshot_bytes <= guard.max_copy_gb * GB
        self._can_undo = affordable or guard.form == "undo"
        self.acts = watchdog.mode in ("auto", "table")
        self.pilot = Pilot(watchdog, Abilities(frozenset(CONFIG_KEYS), True, self._can_undo))
        self._ladder = Ladder(learner, folder.checkpoints, watchdog.snapshots)
        self._before: object | None = None
        """The state before the step, for an undo."""
        self._retry: object | None = None
        """The rollouts of a step that was undone."""
        self._step_seconds = 0.0
        self._began = time.monotonic()
        self._saves = 0
        self.step = 0
        self.weights_step = 0
        """The step that made the current weights."""
        self.stop_reason: str | None = None

        checkpoint = folder.checkpoints.read()
        folder.cut_back(checkpoint.step if checkpoint else -1)
        folder.checkpoints.sweep()
        start = checkpoint.initial if checkpoint else learner.evaluate("val")
        self.initial_test = checkpoint.initial_test if checkpoint else learner.evaluate("test")
        self.examiner = Examiner(learner, self._ladder, watchdog, start)
        if checkpoint:
            self._resume(checkpoint)
        else:
            self._take_off()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def over(self) -> bool:
        return self.stop_reason is not None or self.step >= self.learner.total_steps

    def advance(self) -> Signals:
        began = time.perf_counter()
        self._follow_schedule()
        self._keep_state()
        self.step += 1
        signals, stands = self._attempt()
        self._step_seconds = time.perf_counter() - began
        signals = self._validated(replace(signals, step_seconds=self._step_seconds))
        if stands:
            signals = self._observe(signals)
        if signals.score is not None and not self.pilot.distrusts_reward and self._compares:
            self.examiner.remember(self.step)
        signals = replace(signals, policy_step=self.learner.policy_step)
        self._record_notices()
        self.folder.append_metrics(signals)
        return signals

    @property
    def retrying(self) -> bool:
        """Whether rollouts are waiting for another try. A checkpoint cannot hold them."""
        return self._retry is not None and not self.over

    def checkpoint(self) -> None:
        self.folder.sync()
        self._ladder.save()
        self._saves += 1
        checkpoint = Checkpoint(
            step=self.step,
            weights_step=self.weights_step,
            serial=self._saves,
            seconds=self.seconds,
            stop_reason=self.stop_reason,
            pilot=self.pilot.state_dict(),
            snapshots=self._ladder.steps,
            snapshot_every_steps=self._ladder.every_steps,
            initial=self.examiner.start,
            initial_test=self.initial_test,
            best=self.examiner.best,
        )
        self.folder.checkpoints.write(checkpoint, self.learner.save)

    def record(self, rule: str, seen: str) -> None:
        self.folder.append_incident(plain_note(rule, self.step, seen))

    def record_samples(self, moment: Literal["start", "before_rollback", "end"]) -> None:
        samples = list(self.examiner.current(self.step).samples)
        self.folder.append_samples(SampleSet(step=self.step, moment=moment, samples=samples))

    def tell(self, event: Literal["rollback", "stop", "end"], text: str) -> None:
        news = Event(event, str(self.folder.path), self.step, text)
        for failure in notify(self.config.notify, news):
            self.record("notify", failure)

    def perform(self, actions: Iterable[Action]) -> None:
        for action in actions:
            incident = action.incident
            if action.kind == "rollback":
                assert action.restore_to is not None
                self.record_samples("before_rollback")
                self._ladder.restore(action.restore_to)
                self._ladder.drop_after(action.restore_to)
                self.weights_step = action.restore_to
                self.examiner.rewind(self.step, action.restore_to)
            elif action.restore_to is not None:
                self.learner.restore(self._before)
            if action.changes:
                self.learner.set_knobs(action.apply(self.learner.knobs))
            self.folder.append_incident(incident)
            if action.kind == "stop":
                self.stop_reason = incident.message
            if incident.action in ("rollback", "stop"):
                self.tell(incident.action, incident.message)
            if incident.rule == "kl_variance" and not self.learner.reference_intact():
                seen = "the frozen reference's weights have changed, so every KL is wrong"
                verdict = Verdict("reference_changed", self.step, "alarm", seen)
                self.perform([act(verdict, "stop", "stopped") if self.acts else note(verdict)])

    @property
    def _compares(self) -> bool:
        return self.config.watchdog.mode != "off"

    def _take_off(self) -> None:
        signals = self._validated(Signals(step=0, policy_step=0))
        self.record_samples("start")
        self.perform(self.pilot.observe(signals, self.learner.knobs))
        self._record_notices()
        self.folder.append_metrics(signals)
        if self.acts:
            self._ladder.add(0)

    def _resume(self, checkpoint: Checkpoint) -> None:
        learner = self.learner
        learner.load(self.folder.checkpoints.trainer_path(checkpoint))
        self.step, self._saves = checkpoint.step, checkpoint.serial
        self.weights_step, self.stop_reason = checkpoint.weights_step, checkpoint.stop_reason
        self._began -= checkpoint.seconds
        self.pilot.load_state_dict(checkpoint.pilot)
        self._ladder.resume(checkpoint.snapshots, checkpoint.snapshot_every_steps)
        self._ladder.pinned = checkpoint.best.step
        self.examiner.best = checkpoint.best

    def _follow_schedule(self) -> None:
        knobs = self.learner.knobs
        wanted = changed_knobs(self.config.changes, self.step, knobs)
        if wanted is not knobs:
            self.learner.set_knobs(wanted)
            moved = (name for name in CONFIG_KEYS if getattr(wanted, name) != getattr(knobs, name))
            self.pilot.reconfigure({name: getattr(wanted, name) for name in moved})

    def _keep_state(self) -> None:
        if not self.acts or self._retry is not None:
            return
        self._before = None  # Dropped first, so that its memory can be used again.
        if self.pilot.guards and self._can_undo:
            self._before = self.learner.snapshot()
        self._ladder.offer(self.step, self._step_seconds, self._before)

    def _attempt(self) -> tuple[Signals, bool]:
        """Try one step. Also says whether it stands, and so is the watchdog's to see."""
        learner, pilot, step = self.learner, self.pilot, self.step
        rollouts, self._retry = self._retry, None
        if rollouts is None:
            rollouts = learner.collect()
            batch = replace(learner.inspect(rollouts), step=step)
            rescore = self.examiner.rescore if self.acts else None
            self.perform(pilot.screen(batch, learner.knobs, rescore, self._validation_due))
            if pilot.holds:
                return replace(batch, update_kl=0.0), self.stop_reason is None
        knobs, stop_kl = learner.knobs, pilot.stop_kl(learner.policy_step)
        signals = learner.update(rollouts, measure_kl=True, stop_kl=stop_kl)
        signals = replace(signals, step=step)
        actions = pilot.guard(signals, knobs, self._ladder.steps)
        self.perform(actions)
        if any(action.kind == "undo" for action in actions):
            self._retry = rollouts
        stands = all(action.kind in ("note", "adjust") for action in actions)
        if stands:
            self.weights_step = step
        return signals, stands

    def _observe(self, signals: Signals) -> Signals:
        # An extra validation calls the reward, and `observe` must do nothing that `off` does not.
        examines = self.acts or signals.score is not None
        examine = partial(self.examiner.checkup, self.step) if examines else None
        actions = self.pilot.observe(signals, self.learner.knobs, self._ladder.steps, examine)
        self.perform(actions)
        # Pruning compares the policies that runs go on with, not ones that they have discarded.
        return self._validated(signals)

    @property
    def _validation_due(self) -> bool:
        total = self.learner.total_steps
        every = self.config.eval.every_steps or max(total // _VALIDATIONS, 1)
        return self.step % every == 0 or self.step == total

    def _validated(self, signals: Signals) -> Signals:
        if not self._validation_due:
            return signals
        policy = self.examiner.current(self.step)
        return replace(
            signals,
            score=policy.score,
            score_error=policy.score_error,
            monitor_score=health.monitor_score(policy),
            perplexity=policy.perplexity,
            healthy=not self.examiner.problems(self.step),
        )

    def _record_notices(self) -> None:
        for notice in self.learner.take_notices():
            self.perform(self.pilot.relay(notice, self.step))
