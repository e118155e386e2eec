"""The pilot: signals in, actions out. Its driver performs them and records their incidents."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, median_low
from typing import Any

from autotune.pilot import drift, gate, lr_tuner, remedies
from autotune.pilot.actions import (
    CONFIG_KEYS,
    Abilities,
    Action,
    Changes,
    Checkup,
    Situation,
    act,
    as_value,
    note,
)
from autotune.pilot.adjustments import Adjuster
from autotune.pilot.guard import StepGuard
from autotune.pilot.issued import Issued
from autotune.pilot.recovery import Recovery, from_cause, onset
from autotune.pilot.state import migrated
from autotune.store.run_records import Value
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import rule_named
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.interface import Notice
from trainer.knobs import Knobs
from trainer.signals import Signals

_NOTICE_AGAIN_STEPS = 10
_PARTS = ("issued", "gate", "guard", "adjuster", "recovery", "brake", "tuner")
_SIGNAL_STEPS, _LEAST_SIGNAL = 8, 0.02


class Pilot:
    """Every driver calls `observe`. One that controls the step also calls `screen` and `guard`."""

    def __init__(self, config: WatchdogConfig, abilities: Abilities, auto_lr: bool = False) -> None:
        self._config, self._auto_lr = config, auto_lr
        self._abilities = abilities
        self.judges = config.mode in ("auto", "observe")
        """Whether the guard, the gate, the detectors and the brake are at work."""
        self._watchdog = Watchdog(config, detectors=self.judges, table=True)
        self._issued = Issued(config=config)
        self._gate = gate.Gate(config=config)
        self._guard = StepGuard(config=config)
        self._adjuster = Adjuster(config=config)
        self._recovery = Recovery(config=config)
        self._brake = drift.Brake(config=config)
        self._tuner = lr_tuner.LearningRateTuner(config=config)

    @property
    def interventions(self) -> int:
        return self._issued.interventions

    @property
    def guards(self) -> bool:
        """Whether `guard` wants update KL to be measured."""
        return self.judges and self._config.guard.form != "off"

    @property
    def tunes_lr(self) -> bool:
        return self._auto_lr and not self._tuner.replaced

    @property
    def distrusts_reward(self) -> bool:
        """Whether validation scores are as little to be trusted as the training reward."""
        return self._suspected not in (None, gate.JUMP)

    @property
    def holds(self) -> bool:
        """Whether the batch that was just screened must not be learned from."""
        return self._suspected not in (None, gate.OUTLIERS)

    @property
    def explores(self) -> bool:
        """Whether training still samples more than one answer, and so can still learn."""
        history = self._watchdog.history
        if alike := history["no_signal_groups"].last(_SIGNAL_STEPS):
            return 1 - fmean(alike) > _LEAST_SIGNAL
        return fmean(history["diversity"].last(_SIGNAL_STEPS) or [0]) > _LEAST_SIGNAL

    def screen(
        self,
        batch: Signals,
        knobs: Knobs,
        rescore: gate.Rescore | None = None,
        validating: bool = False,
        extremes: gate.Extremes | None = None,
    ) -> list[Action]:
        """Look at a batch's rewards before it is learned from."""
        if not self.judges or not self._config.gate.max_steps:
            return []
        self._meet(knobs)
        last_kl = self._guard.last_update_kl
        actions = self._gate.screen(batch, knobs, last_kl, rescore, validating, extremes)
        if gate.accepts_change(actions):
            self._watchdog.restate_rewards(self._gate.rescaling)
            self._adjuster.probations = [
                t for t in self._adjuster.probations if t.signal != "reward"
            ]
        return self._issue(actions, knobs)

    def recheck(self, step: int, knobs: Knobs, rescore: gate.Rescore) -> list[Action]:
        """After a validation: whether the reward changed while that was being scored."""
        return [] if self._gate.suspicion else self.screen(Signals(step), knobs, rescore, True)

    def limit_drift(self, step: int, cost: drift.Cost, knobs: Knobs) -> list[Action]:
        """With a learned reward, before `observe`: hold back a run that drifts too fast."""
        if not self.judges:
            return []
        self._meet(knobs)
        kl = fmean(
            [*self._watchdog.history["kl"].last(self._config.table.check_steps - 1), cost.kl]
        )
        actions = self._brake.apply(step, cost._replace(kl=kl), knobs)
        self._cap_lr(actions)
        return self._issue(actions, knobs)

    def stop_kl(self, policy_step: int) -> float | None:
        """The update KL at which the step after `policy_step` should skip its mini-batches."""
        if not self.guards or self._abilities.undo or self._config.mode == "observe":
            return None
        return self._config.guard.undo_above * self._guard.target_kl(policy_step + 1)

    def search_lr(self, signals: Signals, knobs: Knobs, total_steps: int) -> list[Action]:
        """Before `guard`: the search of `actor.lr: auto`. An undo asks for another try at once."""
        tuner, undo = self._tuner, self._abilities.undo
        if not self.tunes_lr or tuner.found or signals.update_kl is None:
            return []
        self._meet(knobs)
        size = self._guard.measure(signals)
        actions = tuner.search(size, signals, knobs, total_steps, undo=undo)
        return self._issue(actions, knobs)

    def guard(self, signals: Signals, knobs: Knobs, restore_points: Sequence[int]) -> list[Action]:
        """Judge a step's size, given the knobs before it. Never `observe` a step taken back."""
        config, guard = self._config.guard, self._guard
        if not self.guards or signals.update_kl is None:
            return []
        configured = self._meet(knobs)
        size = guard.measure(signals)
        if self._abilities.undo and guard.must_undo(size, knobs):
            actions = [guard.undo(size, knobs)]
            self._tuner.overshot()
        elif size.exceeds(config.rollback_above):
            alarm, now = (
                size.verdict(config.rollback_above, "alarm"),
                Situation(knobs, restore_points),
            )
            actions = [self._roll_back(alarm, now, guard.resized(size, knobs))]
        elif self.tunes_lr:
            actions = self._tuner.keep(guard, size, signals, knobs)
        else:
            ceiling = guard.lr_ceiling or configured.lr * config.max_lr_factor
            actions = guard.keep(size, knobs, ceiling)
        return self._issue(actions, knobs)

    def observe(
        self,
        signals: Signals,
        knobs: Knobs,
        restore_points: Sequence[int] = (),
        examine: Callable[[], Checkup] | None = None,
    ) -> list[Action]:
        """The actions to perform after a step, in order.

        `restore_points` are the steps after which the driver holds a state. `examine` validates
        the current policy, for a driver that can do so on demand.
        """
        if self._config.mode == "off":
            return []
        self._meet(knobs)
        if self._suspected:
            signals = replace(signals, reward=None, reward_variance=None, no_signal_groups=None)
        if self.distrusts_reward:
            signals = replace(signals, score=None, score_error=None, monitor_score=None)
            examine = None
        verdicts = self._watchdog.observe(signals)
        decide = self._with_judgement if self.judges else self._literally
        actions = decide(verdicts, Situation(knobs, restore_points, examine))
        self._cap_lr(actions)
        return self._issue(actions, knobs)

    def relay(self, notice: Notice, step: int) -> list[Action]:
        """Note what the trainer coped with. A reward that keeps failing is noted now and then."""
        if notice.rule == gate.INVALID and not self._issued.is_news(
            "notice", step, _NOTICE_AGAIN_STEPS
        ):
            return []
        return [note(Verdict(notice.rule, step, "note", notice.message.rstrip(".")))]

    def conclude(self, step: int) -> list[Action]:
        return self._recovery.conclude(step, run_ends=True)

    def forget_after(self, step: int) -> None:
        """Take in that the run has gone back to its state after `step`."""
        self._watchdog.rewind(step)
        self._gate.trusted_rewards = [at for at in self._gate.trusted_rewards if at[0] <= step]
        self._brake.readings = [at for at in self._brake.readings if at[0] <= step]
        self._guard.rates = []

    def take_warm_optimizer(self) -> None:
        """Take in that Adam's first steps, which may be larger, were made in another run."""
        self._guard.first_update = 1

    def reconfigure(self, changes: Changes) -> None:
        """Accept knobs that the user's side changed in mid-run as the configured ones."""
        issued, adjuster = self._issued, self._adjuster
        if issued.configured is not None:
            issued.configured = replace(issued.configured, **changes)
        issued.touched = sorted({*issued.touched, *changes})
        adjuster.probations = [t for t in adjuster.probations if changes.keys().isdisjoint(t.knobs)]
        if "lr" in changes:
            self._guard.lr_ceiling, self._guard.rates = None, []
            self._tuner.replaced = self._auto_lr

    def settled(self, knobs: Knobs) -> dict[str, Value]:
        """The run-config keys that the pilot moved, and where to."""
        if self._guard.rates:
            # The guard's last rate is an accident of the last few batches.
            knobs = replace(knobs, lr=median_low(self._guard.rates))
        return {
            CONFIG_KEYS[name]: as_value(getattr(knobs, name))
            for name in self._issued.touched
            if getattr(knobs, name) != getattr(self._issued.configured, name, None)
            or (name == "lr" and self._tuner.replaced)
        }

    def state_dict(self) -> dict[str, Any]:
        parts = {name: getattr(self, f"_{name}").model_dump(mode="json") for name in _PARTS}
        return parts | {"watchdog": self._watchdog.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migrated(state)
        self._watchdog.load_state_dict(state["watchdog"])
        for name in _PARTS:
            kind = type(getattr(self, f"_{name}"))
            setattr(self, f"_{name}", kind(**state.get(name, {}), config=self._config))

    def _cap_lr(self, remedies: list[Action]) -> None:
        # A cut of the rate at which `auto` only begins its search is no limit on what it finds.
        searching = self.tunes_lr and not self._tuner.found
        for action in remedies if self._config.mode == "auto" and not searching else ():
            self._guard.lr_ceiling = action.changes.get("lr", self._guard.lr_ceiling)

    def _literally(self, verdicts: list[Verdict], now: Situation) -> list[Action]:
        actions, knobs = [], now.knobs
        for verdict in verdicts:
            rule, changes = rule_named(verdict.rule), remedies.changes(verdict, knobs, self._config)
            if rule.rolls_back:
                return [self._roll_back(from_cause(verdict), now, changes)]
            if rule.stops(verdict, self._config):
                return [act(verdict, "stop", "stopped early")]
            for action in self._adjust(verdict, knobs, changes):
                actions.append(action)
                knobs = action.apply(knobs)
        return actions

    def _with_judgement(self, verdicts: list[Verdict], now: Situation) -> list[Action]:
        verdicts = [verdict for verdict in verdicts if not remedies.is_held(verdict, now.knobs)]
        if alarm := self._confirmed_alarm(verdicts, now):
            rules = {alarm.rule, *(verdict.rule for verdict in verdicts)}
            kl = self._watchdog.history["kl"].mean(self._config.table.check_steps)
            changes = remedies.after_rollback(rules, now.knobs, self._config, kl)
            return [self._roll_back(alarm, now, changes)]
        adjuster, history, knobs = self._adjuster, self._watchdog.history, now.knobs
        actions = self._recovery.conclude(history.latest.step)
        for trial in [t for t in adjuster.probations if t.due_step <= history.latest.step]:
            actions.append(adjuster.conclude(trial, knobs, history))
            knobs = actions[-1].apply(knobs)
        recovering = self._recovery.probation is not None
        for verdict in verdicts:
            changes = adjuster.changes(verdict, knobs, history, recovering=recovering)
            for action in self._adjust(verdict, knobs, changes):
                actions.append(action)
                if action.changes and self._config.mode == "auto":
                    adjuster.begin(action, knobs, history)
                    knobs = action.apply(knobs)
        return actions + adjuster.relax(knobs, history)

    def _confirmed_alarm(self, verdicts: list[Verdict], now: Situation) -> Verdict | None:
        """The alarm to act on. Held-out prompts can raise one, and can dismiss one."""
        alarms = [from_cause(v) for v in verdicts if v.severity == "alarm"]
        latest, held = self._watchdog.history.latest, self._gate.suspicion
        dropped = held is not None and held.step == latest.step
        breach = self._adjuster.grave_breach(verdicts, self._watchdog.history)
        worried = dropped or breach or any(verdict.severity != "note" for verdict in verdicts)
        due = latest.score is not None or self._brake.overran(latest.step)
        if now.examine is None or not (worried or due):
            return min(alarms, key=onset, default=None)
        checkup = now.examine()
        if checkup.improving:
            return None
        if checkup.text_passes:
            alarms = [alarm for alarm in alarms if not rule_named(alarm.rule).about_text]
        if breach and not checkup.gained:
            seen = f"{breach.seen}, with no gain on training or held-out prompts"
            alarms.append(replace(breach, seen=seen, onset_step=checkup.best_step + 1))
        # The checkup has compared the snapshots themselves, so its onset is the surer one.
        return checkup.setback or min(alarms, key=onset, default=None)

    def _adjust(self, verdict: Verdict, knobs: Knobs, changes: Changes) -> list[Action]:
        if self.tunes_lr:
            changes = {name: value for name, value in changes.items() if name != "lr"}
        if self._abilities.adjust and (changes := self._possible(changes, knobs)):
            return [act(verdict, "adjust", "", knobs, changes)]
        if verdict.severity == "note" and not self._issued.is_news(verdict.rule, verdict.step):
            return []
        if verdict.severity == "alarm":
            text = rule_named(verdict.rule).about_text
            why = "responses to held-out prompts pass" if text else "held-out prompts still improve"
            return [note(verdict, f"went on, since {why}")]
        remark = "went on" if rule_named(verdict.rule).rolls_back else "changed nothing"
        return [note(remedies.with_advice(verdict), remark)]

    def _roll_back(self, verdict: Verdict, now: Situation, changes: Changes) -> Action:
        if not self._abilities.rollback:
            now = replace(now, restore_points=())
        return self._recovery.roll_back(verdict, now, self._possible(changes, now.knobs))

    def _issue(self, actions: list[Action], knobs: Knobs) -> list[Action]:
        if self._config.mode == "observe":
            self._guard.retries = 0
            return [noted for action in actions if (noted := self._issued.only_noted(action))]
        issued, sent = self._issued, []
        for action in actions:
            issued.interventions += action.kind != "note" and not action.routine
            issued.touched = sorted({*issued.touched, *action.changes})
            knobs, point = action.apply(knobs), action.restore_to
            if action.kind == "rollback" and point is not None:
                self.forget_after(point)
                self._adjuster.probations = []
                self._recovery.begin(action.incident.rule, action.incident.step, point)
            if point is not None:
                # A restore brings back old knobs, and would silently drop every remedy so far.
                action = replace(action, changes={k: getattr(knobs, k) for k in issued.touched})
            sent.append(action)
        return sent

    def _possible(self, changes: Changes, knobs: Knobs) -> Changes:
        able = self._abilities.knobs
        if self.judges and knobs.kl_controller == "hold":
            able -= {"kl_coef", "kl_controller"}  # That controller sets its own penalty.
        return {
            name: value
            for name, value in changes.items()
            if name in able and value != getattr(knobs, name)
        }

    def _meet(self, knobs: Knobs) -> Knobs:
        self._issued.configured = self._issued.configured or knobs
        return self._issued.configured

    @property
    def _suspected(self) -> str | None:
        held = self._gate.suspicion
        return held.rule if held and self._config.mode == "auto" else None
