"""The pilot: signals in, actions out. Its driver performs them and records their incidents."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

from pydantic import BaseModel

from autotune.pilot.actions import CONFIG_KEYS, Abilities, Action, Changes, act, as_value, note
from autotune.pilot.lr_schedule import FOUND
from autotune.pilot.pace import Course, Pace
from autotune.store.run_records import Action as Kind
from autotune.store.run_records import Value
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import rule_named
from autotune.watchdog.verdict import Verdict, apart, without_noise
from autotune.watchdog.watchdog import Watchdog
from trainer.knobs import Knobs
from trainer.signals import Signals

_MOST_TRIES = 8
_RUINOUS, _STEEPEST_CLIMB = 3.0, 5.0
"""Where a step cannot be undone: it is rolled back at this many times the limit, and the search for
a rate climbs by at most that factor a step."""
_SLOWER = 0.5
"""What a rollback multiplies the learning rate by."""
_MOST_RAISE = 4.0
"""In `auto`, the most that raises of the KL coefficient multiply to."""
_NOTE_AGAIN_STEPS = 100
_RATES_KEPT = 256


class Memory(BaseModel):
    """What the pilot has done and said, so that it neither loses nor repeats any of it."""

    configured: Knobs | None = None
    """The knobs without the pilot."""
    touched: list[str] = []
    """Knobs that were changed on purpose, and so must survive a restore."""
    replaced: bool = False
    """Whether the user has set a learning rate in place of `auto`."""
    rates: list[float] = []
    """The learning rates of the newest steps."""
    coef_factor: float = 1.0
    """What the standing raises of the KL coefficient multiply to."""
    interventions: int = 0
    noted: dict[str, int] = {}
    """The last step at which each rule left a note."""
    rollbacks: int = 0
    last: tuple[int, int] | None = None
    """The step of the last rollback, and the one that it went back to."""


class Pilot:
    """A driver that controls the step calls `before_step`, then `after_update` until one stands.

    Every driver then calls `watch` and `respond`.
    """

    def __init__(self, config: WatchdogConfig, abilities: Abilities, auto_lr: bool = False) -> None:
        self._config, self._abilities, self._auto_lr = config, abilities, auto_lr
        self.judges = config.mode in ("auto", "observe")
        self.guards = self.judges and config.guard.form != "off"
        self.watchdog = Watchdog(config, detectors=self.judges, table=True)
        self.memory = Memory()
        self._pace = Pace(config=config, guards=self.guards and config.mode == "auto")
        self._total_steps = self._tries = 0
        self._undone: tuple[Verdict, Knobs] | None = None

    @property
    def tunes_lr(self) -> bool:
        return self._auto_lr and not self.memory.replaced

    @property
    def _searches(self) -> bool:
        return self.tunes_lr and self._pace.reach is None

    def before_step(self, step: int, total_steps: int, knobs: Knobs) -> list[Action]:
        self._total_steps, self._tries, self._undone = total_steps, 0, None
        course, actions = self._course(step, knobs), []
        if self._pace.is_held_back(course) and self.is_news("held back", step, math.inf):
            seen = f"KL has reached {self._pace.kl:.2g}, and a learned reward allows little more"
            verdict = Verdict("over_optimisation", step, "note", seen, {"kl": self._pace.kl})
            actions += self.issue([act(verdict, "adjust", "took ever smaller steps")], knobs)
        lr = self._pace.rate(course) if "lr" in self._abilities.knobs else knobs.lr
        return actions + ([] if lr == knobs.lr else self.issue([_routine(step, knobs, lr)], knobs))

    def stop_kl(self, batch: Signals, knobs: Knobs) -> float | None:
        """Where a step cannot be undone, the update KL at which to skip its other mini-batches."""
        if not self._pace.guards or self._abilities.undo:
            return None
        return self._pace.limit(self._course(batch.step, knobs), batch.entropy)

    def after_update(self, signals: Signals, knobs: Knobs, points: Sequence[int]) -> list[Action]:
        """Judge an update's size, given the knobs before it. After an undo, take the step again."""
        if signals.update_kl is None:
            return []
        pace, course = self._pace, self._course(signals.step, knobs)
        danger = _danger(signals, pace.limit(course, signals.entropy)) if self.guards else None
        if danger and not pace.guards:
            return self._stand(course, signals) + self.issue(
                [act(danger, "undo", "took the step again")], knobs
            )
        pace.overruled |= danger is not None
        lr = pace.retry(course, signals, dangerous=danger is not None)
        self._tries += 1
        if lr and self._abilities.undo and (danger or self._tries < _MOST_TRIES):
            return self.issue([self._undo(course, signals, danger, lr)], knobs)
        if not lr or self._abilities.undo:
            return self._stand(course, signals)
        # Now overruled, the pace makes no allowance for Adam's first steps. That tells a sound rate
        # from a wrong one, but a step does the same harm whenever it comes.
        if danger and not signals.update_kl <= _RUINOUS * pace.limit(course, signals.entropy):
            changes = {"lr": pace.start_over(course)}
            return self.issue([self._roll_back(danger, knobs, changes, points)], knobs)
        pace.follow(signals)
        if not danger:
            lr = min(lr, knobs.lr * _STEEPEST_CLIMB)
            return self.issue([_routine(course.step, knobs, lr)], knobs)
        pace.learn(course, signals, outright=True)
        done = "skipped any other mini-batches"
        return self.issue([act(danger, "adjust", done, knobs, {"lr": lr})], knobs)

    def limit_drift(self, kl: float) -> None:
        """Have the run come to rest before its reference KL reaches this."""
        if self._pace.guards:
            self._pace.drift_limit = kl

    def watch(self, signals: Signals, knobs: Knobs) -> list[Verdict]:
        self._course(signals.step, knobs)
        verdicts = [] if self._config.mode == "off" else self.watchdog.observe(signals)
        return [one for one in verdicts if not (self.judges and _is_on_purpose(one, knobs))]

    def respond(
        self,
        verdicts: list[Verdict],
        knobs: Knobs,
        points: Sequence[int],
        setback: Verdict | None = None,
    ) -> list[Action]:
        """`points` are the steps after which the driver holds a state.

        Where the driver can compare models, only the `setback` that it has found is a reason to go
        back. Elsewhere a detector's alarm is the evidence.
        """
        if not self._abilities.compare:
            alarms = (from_cause(one) for one in verdicts if one.severity == "alarm")
            setback = min(alarms, key=lambda alarm: alarm.onset, default=None)
        if setback:
            changes: Changes = {"lr": knobs.lr * _SLOWER}
            return self.issue([self._roll_back(setback, knobs, changes, points)], knobs)
        actions, now = [], knobs
        for verdict in verdicts:
            rule, changes = rule_named(verdict.rule), self._remedy(verdict, now)
            if not self.judges and rule.rolls_back:
                actions.append(self._roll_back(from_cause(verdict), now, changes, points))
                break
            if not self.judges and rule.stops(verdict, self._config):
                actions.append(act(verdict, "stop", "stopped early"))
                break
            if changes and self._abilities.adjust:
                actions.append(act(verdict, "adjust", "", now, changes))
                now = actions[-1].apply(now)
            elif verdict.severity != "note" or self.is_news(verdict.rule, verdict.step):
                actions.append(note(_with_advice(verdict), self._why_not(verdict)))
        return self.issue(actions + self._relax(now), knobs)

    def issue(self, actions: list[Action], knobs: Knobs) -> list[Action]:
        """Remember what is about to be done. In `observe`, only notes are left of it."""
        memory, sent = self.memory, []
        for action in actions:
            incident, point = action.incident, action.restore_to
            if self._config.mode == "observe" and action.kind != "note" and not action.routine:
                # Nothing was cured, so the same action would be called for at every step.
                news = self.is_news(f"{incident.rule} {action.kind}", incident.step)
                sent += [action.withheld()] * news
                continue
            memory.interventions += action.kind != "note" and not action.routine
            memory.touched = sorted({*memory.touched, *action.changes})
            knobs = action.apply(knobs)
            if incident.rule == "kl_high" and action.changes and self.judges:
                memory.coef_factor *= self._config.table.kl_high_factor
            # A cut of the rate at which `auto` only begins its search is no limit on what it finds.
            if "lr" in action.changes and incident.rule != "step_guard" and not self._searches:
                self._pace.lr_ceiling = knobs.lr
            if action.kind == "rollback" and point is not None:
                memory.rollbacks += 1
                memory.last = incident.step, point
                self.forget_after(point)
            if point is not None:
                # A restore brings back old knobs, and would silently drop every change so far.
                action = replace(action, changes={k: getattr(knobs, k) for k in memory.touched})
            sent.append(action.in_force(self._pace.schedule))
        return sent

    def forget_after(self, step: int) -> None:
        """Take in that the run has gone back to its state after `step`."""
        self.watchdog.rewind(step)
        self._pace.kl = max(self.watchdog.history["kl"].mean(1) or 0.0, 0.0)
        self.memory.rates = []

    def reconfigure(self, changes: Changes) -> None:
        """Accept knobs that the user's side changed in mid-run as the configured ones."""
        memory = self.memory
        if memory.configured is not None:
            memory.configured = replace(memory.configured, **changes)
        memory.touched = sorted({*memory.touched, *changes})
        if "kl_coef" in changes:
            memory.coef_factor = 1.0
        if "lr" in changes:
            self._pace.lr_ceiling, self._pace.overruled = None, False
            memory.rates, memory.replaced = [], self._auto_lr

    def settled(self, knobs: Knobs) -> dict[str, Value]:
        """The run-config keys that the pilot moved, and where to."""
        memory = self.memory
        if memory.rates:  # The last rate is an accident of the last few batches.
            knobs = replace(knobs, lr=median_low(memory.rates))
        return {
            CONFIG_KEYS[name]: as_value(getattr(knobs, name))
            for name in memory.touched
            if getattr(knobs, name) != getattr(memory.configured, name, None)
            or (name == "lr" and memory.replaced)
        }

    def state_dict(self) -> dict[str, Any]:
        memory, pace = (part.model_dump(mode="json") for part in (self.memory, self._pace))
        return {"memory": memory, "pace": pace, "watchdog": self.watchdog.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migrated(state)
        self.watchdog.load_state_dict(state["watchdog"])
        self.memory = Memory(**state["memory"], **state.get("recovery", {}))
        self._pace = Pace(**state["pace"], config=self._config, guards=self._pace.guards)

    def _course(self, step: int, knobs: Knobs) -> Course:
        configured = self.memory.configured = self.memory.configured or knobs
        return Course(step, self._total_steps, knobs, None if self.tunes_lr else configured.lr)

    def _undo(self, course: Course, signals: Signals, danger: Verdict | None, lr: float) -> Action:
        before = course.step - 1
        if danger and self._tries > _MOST_TRIES:
            done = f"stopped, since {_MOST_TRIES} tries at ever smaller rates did no better"
            return act(danger, "stop", done, restore_to=before)
        if danger and self._tries == 1 and not self._searches:
            self._undone = danger, course.knobs
            if self._pace.reach:
                self._pace.learn(course, signals)
        return _routine(course.step, course.knobs, lr, restore_to=before)

    def _stand(self, course: Course, signals: Signals) -> list[Action]:
        """Learn from a step that stands, and tell what it took to get there."""
        pace, knobs, told = self._pace, course.knobs, []
        searched = pace.reach is None
        if searched or not self._undone:  # A retry was made to measure, and so shows nothing new.
            pace.learn(course, signals)
        pace.follow(signals)
        self.memory.rates = [*self.memory.rates[-_RATES_KEPT:], knobs.lr]
        if self._undone:
            danger, first = self._undone
            done = act(danger, "undo", "took the step again", first, {"lr": knobs.lr})
            told.append(replace(done, changes={}))
        if searched and pace.reach and self.tunes_lr:
            seen = f"found a learning rate of {signals.lr:.2g}, at which a step moves the policy "
            seen += f"by {signals.update_kl:.2g} nats a token"
            told.append(note(Verdict(FOUND, course.step, "note", seen)))
        return self.issue(told, knobs)

    def _roll_back(
        self, verdict: Verdict, knobs: Knobs, changes: Changes, points: Sequence[int]
    ) -> Action:
        """Return to the newest state from before the onset; or stop, with none or no budget."""
        able, verdict, last = self._abilities, _with_advice(verdict), self.memory.last
        budget = self._config.recovery.max_rollbacks
        points = sorted(point for point in points if point < verdict.onset)
        if not (points and able.rollback):
            return act(verdict, "stop", "stopped, with no earlier state to return to")
        if self.memory.rollbacks >= budget:
            return act(verdict, "stop", f"stopped, since the budget of {budget} rollbacks is spent")
        if last and not able.compare and points[-1] <= last[0] and self._config.mode == "auto":
            # The trouble came straight back, and nothing shows the restored state to be free of it.
            points = [at for at in points if at < last[1]] or points[:1]
        done, changes = f"rolled back to step {points[-1]}", self._possible(changes, knobs)
        return act(verdict, "rollback", done, knobs, changes, restore_to=points[-1])

    def _remedy(self, verdict: Verdict, knobs: Knobs) -> Changes:
        """`table` applies every row's. Healthy runs breach most rows, so `auto` acts on two."""
        config, cure = self._config, rule_named(verdict.rule).remedy
        raised = self.memory.coef_factor * config.table.kl_high_factor
        room = raised <= _MOST_RAISE and knobs.kl_controller != "hold"
        due = verdict.rule == "critic_diverged" or (verdict.rule == "kl_high" and room)
        applies = due or not self.judges
        return self._possible(cure(knobs, config, verdict), knobs) if cure and applies else {}

    def _relax(self, knobs: Knobs) -> list[Action]:
        """Give back the raises of the KL coefficient once KL is in its band again."""
        history, limits = self.watchdog.history, self._config.table
        kl = history["kl"].mean(limits.check_steps)
        if (
            self.memory.coef_factor == 1
            or kl is None
            or kl >= min(limits.kl_elevated, limits.kl_high)
        ):
            return []
        coef, self.memory.coef_factor = knobs.kl_coef / self.memory.coef_factor, 1.0
        seen = f"mean KL is back at {without_noise(kl):.3g}"
        verdict = Verdict("kl_relaxed", history.latest.step, "note", seen, {"kl": kl})
        return [act(verdict, "adjust", "", knobs, {"kl_coef": coef})]

    def _why_not(self, verdict: Verdict) -> str:
        if verdict.severity != "note" and self._abilities.compare:
            return "went on, since no earlier model is clearly better on held-out prompts"
        return "went on" if rule_named(verdict.rule).rolls_back else "changed nothing"

    def _possible(self, changes: Changes, knobs: Knobs) -> Changes:
        able = self._abilities.knobs
        return {k: v for k, v in changes.items() if k in able and v != getattr(knobs, k)}

    def is_news(self, key: str, step: int, again: float = _NOTE_AGAIN_STEPS) -> bool:
        """A trouble that lasts is noted now and then, and not at every step."""
        last = self.memory.noted.get(key)
        if last is not None and step - last < again:
            return False
        self.memory.noted[key] = step
        return True


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases divided the pilot otherwise. Each part takes the fields that it knows."""
    if "pace" in state:
        return state
    parts = (part for name, part in state.items() if name != "watchdog")
    old = {name: value for part in parts for name, value in part.items()}
    old["overruled"] = "lr" in old["touched"]
    return {"watchdog": state["watchdog"], "memory": old, "pace": old, "gate": old}


def from_cause(verdict: Verdict) -> Verdict:
    """Move the onset to the step that did the harm.

    A step's responses come from the weights that the step before it left.
    """
    if rule_named(verdict.rule).after_update and verdict.onset_step is not None:
        return verdict
    return replace(verdict, onset_step=max(verdict.onset - 1, 1))


def _with_advice(verdict: Verdict) -> Verdict:
    advice = rule_named(verdict.rule).advice
    return replace(verdict, seen=f"{verdict.seen} ({advice})") if advice else verdict


def _is_on_purpose(verdict: Verdict, knobs: Knobs) -> bool:
    """Whether a row objects to a level of KL that the `hold` controller was asked to keep."""
    row = rule_named(verdict.rule).row
    held = knobs.kl_controller == "hold" and row is not None and "kl" in row.needs
    return held and verdict.evidence.get("kl", knobs.kl_target * 2) < knobs.kl_target * 2


def _danger(signals: Signals, limit: float) -> Verdict | None:
    size = signals.update_kl or 0.0
    if size <= limit:
        return None
    seen = "update KL was {}, over the limit of {}".format(*apart(size, limit))
    seen = seen if math.isfinite(size) else "the step left the policy not finite"
    return Verdict("step_guard", signals.step, "warning", seen, {"update_kl": size, "limit": limit})


def _routine(step: int, knobs: Knobs, lr: float, restore_to: int | None = None) -> Action:
    verdict, changes = Verdict("step_guard", step, "note", "pacing"), {"lr": lr}
    kind: Kind = "adjust" if restore_to is None else "undo"
    return replace(act(verdict, kind, "", knobs, changes, restore_to), routine=True)
