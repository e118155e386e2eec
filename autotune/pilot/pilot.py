"""The pilot: signals in, actions out. Its driver performs them and records their incidents."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

from autotune.pilot import gate, guard, judgement, recovery, remedies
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
from autotune.pilot.memory import Memory
from autotune.store.run_records import Value
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.table import table_rules
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.watchdog import Watchdog
from trainer.interface import Knobs, Notice
from trainer.signals import Signals

_NOTE_AGAIN_STEPS = 100
"""A breach that lasts is noted again after this long, not at every check."""
_NOTICE_AGAIN_STEPS = 10


class Pilot:
    """Every driver calls `observe`. One that controls the step also calls `screen` and `guard`."""

    def __init__(self, config: WatchdogConfig, abilities: Abilities) -> None:
        self._config = config
        self._abilities = abilities
        self._judges = config.mode in ("auto", "observe")
        self._watchdog = Watchdog(config.detectors if self._judges else None, table_rules(config))
        self._memory = Memory()

    @property
    def interventions(self) -> int:
        return self._memory.interventions

    @property
    def guards(self) -> bool:
        """Whether `guard` wants update KL to be measured."""
        return self._judges and self._config.guard.form != "off"

    @property
    def distrusts_reward(self) -> bool:
        """Whether validation scores are as little to be trusted as the training reward."""
        return self._suspected not in (None, gate.JUMP)

    @property
    def holds(self) -> bool:
        """Whether the batch that was just screened must not be learned from."""
        return self._suspected not in (None, gate.OUTLIERS)

    def screen(
        self,
        batch: Signals,
        knobs: Knobs,
        rescore: gate.Rescore | None = None,
        validating: bool = False,
    ) -> list[Action]:
        """Look at a batch's rewards before it is learned from."""
        if not self._judges or not self._config.gate.max_steps:
            return []
        self._meet(knobs)
        screened = gate.Gate(self._config.gate, self._memory).screen
        return self._issue(screened(batch, knobs, rescore, validating), knobs)

    def stop_kl(self, policy_step: int) -> float | None:
        """The update KL at which the step after `policy_step` should skip its mini-batches."""
        if not self.guards or self._abilities.undo or self._config.mode == "observe":
            return None
        config = self._config.guard
        return config.undo_above * guard.target_kl(policy_step + 1, config, self._memory)

    def guard(self, signals: Signals, knobs: Knobs, restore_points: Sequence[int]) -> list[Action]:
        """Judge a step's size, given the knobs before it. Never `observe` a step taken back."""
        config, memory = self._config.guard, self._memory
        if not self.guards or signals.update_kl is None:
            return []
        self._meet(knobs)
        policy_step = signals.policy_step or signals.step
        memory.first_update = memory.first_update or policy_step
        target = guard.target_kl(policy_step, config, memory)
        stride = guard.Stride(signals.step, signals.update_kl, target)
        if self._abilities.undo and stride.exceeds(config.undo_above):
            actions = [guard.undo(stride, knobs, config, memory)]
        elif stride.exceeds(config.rollback_above):
            verdict = stride.verdict(config.rollback_above, "alarm")
            changes = {"lr": stride.resized(knobs.lr, config)}
            actions = [self._roll_back(verdict, Situation(knobs, restore_points), changes)]
        else:
            actions = guard.trim(stride, knobs, config, memory)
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
        decide = self._with_judgement if self._judges else self._literally
        return self._issue(decide(verdicts, Situation(knobs, restore_points, examine)), knobs)

    def relay(self, notice: Notice, step: int) -> list[Action]:
        """Note what the trainer coped with. A reward that keeps failing is noted now and then."""
        if notice.rule == gate.INVALID and not self._is_news("notice", step, _NOTICE_AGAIN_STEPS):
            return []
        return [note(Verdict(notice.rule, step, "note", notice.message.rstrip(".")))]

    def conclude(self, step: int) -> list[Action]:
        return recovery.end_probations(step, self._memory)

    def forget_after(self, step: int) -> None:
        """Take in that the run has gone back to its state after `step`."""
        memory = self._memory
        self._watchdog.rewind(step)
        memory.trusted_rewards = [seen for seen in memory.trusted_rewards if seen[0] <= step]
        memory.rates = []

    def reconfigure(self, changes: Changes) -> None:
        """Accept knobs that the user's side changed in mid-run as the configured ones."""
        memory = self._memory
        if memory.configured is not None:
            memory.configured = replace(memory.configured, **changes)
        memory.touched = sorted({*memory.touched, *changes})
        memory.probations = [t for t in memory.probations if not changes.keys() & set(t.knobs)]
        if "lr" in changes:
            memory.lr_ceiling, memory.rates = None, []

    def settled(self, knobs: Knobs) -> dict[str, Value]:
        """The run-config keys that the pilot moved, and where to."""
        memory = self._memory
        if memory.rates:
            # The guard's last rate is an accident of the last few batches.
            knobs = replace(knobs, lr=median_low(memory.rates))
        return {
            CONFIG_KEYS[name]: as_value(getattr(knobs, name))
            for name in memory.touched
            if getattr(knobs, name) != getattr(memory.configured, name, None)
        }

    def state_dict(self) -> dict[str, Any]:
        memory = self._memory.model_dump(mode="json")
        return {"memory": memory, "watchdog": self._watchdog.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._memory = Memory.model_validate(state["memory"])
        self._watchdog.load_state_dict(state["watchdog"])

    def _literally(self, verdicts: list[Verdict], now: Situation) -> list[Action]:
        table, actions, knobs = self._config.table, [], now.knobs
        for verdict in verdicts:
            rule, changes = verdict.rule, {}
            if rule in remedies.TABLE_ROLLBACKS:
                if rule == "collapse":
                    changes["kl_coef"] = knobs.kl_coef * table.collapse_factor
                return [self._roll_back(recovery.from_cause(verdict), now, changes)]
            if rule == "kl_runaway" and verdict.evidence["checks"] >= 2 * table.kl_runaway_checks:
                return [act(verdict, "stop", "stopped early")]
            mild = rule == "entropy_low" and verdict.evidence["entropy"] >= table.entropy_low
            if rule in remedies.ADJUSTMENTS and not mild:
                changes.update(remedies.ADJUSTMENTS[rule].change(knobs, self._config))
            for action in self._adjust(verdict, knobs, changes):
                actions.append(action)
                knobs = action.apply(knobs)
        return actions

    def _with_judgement(self, verdicts: list[Verdict], now: Situation) -> list[Action]:
        if alarm := self._confirmed_alarm(verdicts, now):
            rules = {alarm.rule, *(verdict.rule for verdict in verdicts)}
            changes = remedies.after_rollback(rules, now.knobs, self._config)
            return [self._roll_back(alarm, now, changes)]
        config, memory, history = self._config, self._memory, self._watchdog.history
        actions, knobs = [], now.knobs
        for trial in [t for t in memory.probations if t.due_step <= history.latest.step]:
            memory.probations.remove(trial)
            actions.append(judgement.conclude(trial, knobs, history, config, memory))
            knobs = actions[-1].apply(knobs)
        for verdict in verdicts:
            changes = judgement.adjustment(verdict, knobs, history, config, memory)
            for action in self._adjust(verdict, knobs, changes):
                actions.append(action)
                if action.changes and config.mode == "auto":
                    judgement.begin(action, knobs, history, config, memory)
                    knobs = action.apply(knobs)
        if relaxed := judgement.relax(knobs, history, config, memory):
            actions.append(relaxed)
        return actions

    def _confirmed_alarm(self, verdicts: list[Verdict], now: Situation) -> Verdict | None:
        """The alarm to act on. Held-out prompts can raise one, and can dismiss one."""
        alarms = [recovery.from_cause(v) for v in verdicts if v.severity == "alarm"]
        latest = self._watchdog.history.latest
        held = self._memory.suspicion
        dropped = held is not None and held.step == latest.step
        breach = judgement.grave_breach(
            verdicts, self._watchdog.history, self._config, self._memory
        )
        worried = dropped or breach or any(verdict.severity != "note" for verdict in verdicts)
        if now.examine is None or not (worried or latest.score is not None):
            return min(alarms, key=recovery.onset, default=None)
        checkup = now.examine()
        if checkup.improving:
            return None
        if breach and not checkup.gained:
            seen = f"{breach.seen}, with no gain on training or held-out prompts"
            alarms.append(replace(breach, seen=seen, onset_step=checkup.best_step + 1))
        # The checkup has compared the snapshots themselves, so its onset is the surer one.
        return checkup.setback or min(alarms, key=recovery.onset, default=None)

    def _adjust(self, verdict: Verdict, knobs: Knobs, changes: Changes) -> list[Action]:
        if self._abilities.adjust and (changes := self._possible(changes, knobs)):
            return [act(verdict, "adjust", "", knobs, changes)]
        if verdict.severity == "note" and not self._is_news(verdict.rule, verdict.step):
            return []
        if verdict.severity == "alarm":
            return [note(verdict, "went on, since held-out prompts still improve")]
        remark = "went on" if verdict.rule in remedies.TABLE_ROLLBACKS else "changed nothing"
        return [note(remedies.with_advice(verdict), remark)]

    def _roll_back(self, verdict: Verdict, now: Situation, changes: Changes) -> Action:
        if not self._abilities.rollback:
            now = replace(now, restore_points=())
        changes = self._possible(changes, now.knobs)
        return recovery.roll_back(verdict, now, changes, self._config.recovery, self._memory)

    def _issue(self, actions: list[Action], knobs: Knobs) -> list[Action]:
        if self._config.mode == "observe":
            self._memory.retries = 0
            return [noted for action in actions if (noted := self._only_noted(action))]
        issued = []
        for action in actions:
            memory = self._memory
            memory.interventions += action.kind != "note"
            memory.touched = sorted({*memory.touched, *action.changes})
            knobs = action.apply(knobs)
            if action.kind == "rollback":
                self._rewind(action)
            if action.restore_to is not None:
                # A restore brings back old knobs, and would silently drop every remedy so far.
                action = replace(action, changes={k: getattr(knobs, k) for k in memory.touched})
            issued.append(action)
        return issued

    def _rewind(self, rollback: Action) -> None:
        assert rollback.restore_to is not None
        self.forget_after(rollback.restore_to)
        self._memory.rollbacks += 1
        self._memory.probations = []
        if self._judges:
            recovery.begin_probation(rollback, self._config.recovery, self._memory)

    def _only_noted(self, action: Action) -> Action | None:
        incident = action.incident
        if action.kind == "note":
            return action
        # Nothing was cured, so the same action would be called for at every step.
        if not self._is_news(f"{incident.rule} {action.kind}", incident.step):
            return None
        update = {
            "action": "note",
            "would": action.kind,
            "message": f"Not done, since the watchdog only observes: {incident.message}",
            "restored_to": None,
            "knobs_after": incident.knobs_before,
        }
        return Action(incident.model_copy(update=update))

    def _is_news(self, key: str, step: int, again: int = _NOTE_AGAIN_STEPS) -> bool:
        last = self._memory.noted.get(key)
        if last is not None and step - last < again:
            return False
        self._memory.noted[key] = step
        return True

    def _possible(self, changes: Changes, knobs: Knobs) -> Changes:
        return {
            name: value
            for name, value in changes.items()
            if name in self._abilities.knobs and value != getattr(knobs, name)
        }

    def _meet(self, knobs: Knobs) -> None:
        self._memory.configured = self._memory.configured or knobs

    @property
    def _suspected(self) -> str | None:
        held = self._memory.suspicion
        return held.rule if held and self._config.mode == "auto" else None
