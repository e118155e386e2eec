"""In `auto`: whether a breach or an early sign is worth changing a knob for, and if it helped."""

import math
from statistics import fmean, variance

from pydantic import BaseModel

from autotune.pilot import remedies
from autotune.pilot.actions import Action, Changes, act, note
from autotune.pilot.state import Stateful
from autotune.watchdog.history import History
from autotune.watchdog.rules import rule_named
from autotune.watchdog.verdict import Verdict
from trainer.knobs import Knobs

_RETIRED_PROBATIONS = 8
"""A remedy that was taken back is not tried again for this many probations."""


class Probation(BaseModel):
    """An adjustment that has yet to show that it helped, by moving `signal` as `sign` says."""

    rule: str
    step: int
    due_step: int
    signal: str
    sign: int
    before: float
    previous: Knobs
    knobs: list[str]


class Adjuster(Stateful):
    quiet_until: dict[str, int] = {}
    probations: list[Probation] = []
    coef_factor: float = 1.0
    """What the standing raises by `kl_high` and `kl_elevated` multiply to."""

    def changes(
        self, verdict: Verdict, knobs: Knobs, history: History, *, recovering: bool
    ) -> Changes:
        """The changes that a verdict deserves now, which are usually none."""
        rule = rule_named(verdict.rule)
        if not rule.remedy or rule.rolls_back or verdict.step < self.quiet_until.get(rule.name, 0):
            return {}
        changes = remedies.changes(verdict, knobs, self.config)
        match rule.remedy.when:
            case "within_ceiling":
                return self._within_ceiling(rule.name, changes, knobs)
            case "unguarded":
                due = history.latest.update_kl is None
            case "surging":
                surging = self._reward_rise(history, recent=True) > self.config.detectors.sigmas
                due = surging and knobs.kl_controller != "fixed"
            case "stuck":
                # These are worth a try, one at a time, only on a run that has not learned.
                busy = recovering or not all(_raises(trial.rule) for trial in self.probations)
                due = self._reward_rise(history, recent=False) < 1 and not busy
            case "always":
                due = True
        return changes if due else {}

    def grave_breach(self, verdicts: list[Verdict], history: History) -> Verdict | None:
        """A row that the table rolls back for, where the training reward does not excuse it."""
        for verdict in verdicts:
            rule = rule_named(verdict.rule)
            grave = rule.rolls_back and rule.about_policy and verdict.severity == "note"
            due = verdict.step >= self.quiet_until.get("breach", 0)
            if grave and due and self._reward_rise(history, recent=False) < 1:
                self.quiet_until["breach"] = verdict.step + 2 * self.config.recovery.cooldown_steps
                return verdict
        return None

    def begin(self, action: Action, knobs: Knobs, history: History) -> None:
        """Start an adjustment's cooldown and its probation."""
        rule, step, config = action.incident.rule, action.incident.step, self.config
        self.quiet_until[rule] = step + config.recovery.cooldown_steps
        if _raises(rule):
            self.coef_factor *= getattr(config.table, f"{rule}_factor")
            self.quiet_until["kl_elevated"] = self.quiet_until[rule]
        remedy = rule_named(rule).remedy
        if (
            remedy
            and remedy.signal
            and (before := history[remedy.signal].last(config.table.check_steps))
        ):
            trial = Probation(
                rule=rule,
                step=step,
                due_step=step + config.recovery.probation_steps,
                signal=remedy.signal,
                sign=remedy.sign,
                before=fmean(before),
                previous=knobs,
                knobs=list(action.changes),
            )
            self.probations.append(trial)

    def conclude(self, trial: Probation, knobs: Knobs, history: History) -> Action:
        """Say whether an adjustment helped, and take back one that did not."""
        self.probations.remove(trial)
        step, config = history.latest.step, self.config
        now = fmean(history[trial.signal].last(config.table.check_steps))
        name = {"kl": "KL", "grad_norm": "the gradient norm"}.get(trial.signal, trial.signal)
        helped = (now - trial.before) * trial.sign > 0
        seen = (
            f"the change at step {trial.step} {'worked' if helped else 'did not help'}: "
            f"{name} went from {trial.before:.3g} to {now:.3g}"
        )
        verdict = Verdict(trial.rule, step, "note", seen, {"before": trial.before, "after": now})
        if helped or _raises(trial.rule):
            return note(verdict)  # A raise that did not help is escalated by the next check.
        self.quiet_until[trial.rule] = step + _RETIRED_PROBATIONS * config.recovery.probation_steps
        changes = {name: getattr(trial.previous, name) for name in trial.knobs}
        return act(verdict, "adjust", "took it back", knobs, changes)

    def relax(self, knobs: Knobs, history: History) -> list[Action]:
        """Give back a part of the raises once KL is in its band again."""
        step, table = history.latest.step, self.config.table
        kl = history["kl"].mean(table.check_steps)
        if self.coef_factor <= 1 or step < self.quiet_until.get("kl_elevated", 0):
            return []
        if kl is None or kl >= min(table.kl_elevated, table.kl_high):
            return []
        factor = min(table.kl_elevated_factor, self.coef_factor)
        self.coef_factor /= factor
        self.quiet_until["kl_elevated"] = step + self.config.recovery.cooldown_steps
        verdict = Verdict("kl_relaxed", step, "note", f"mean KL is back at {kl:.3g}", {"kl": kl})
        return [act(verdict, "adjust", "", knobs, {"kl_coef": knobs.kl_coef / factor})]

    def _within_ceiling(self, rule: str, changes: Changes, knobs: Knobs) -> Changes:
        # `kl_elevated` must leave room for one `kl_high`, or passing that limit would do nothing.
        table, recovery = self.config.table, self.config.recovery
        factor = table.kl_high_factor * (table.kl_elevated_factor if rule == "kl_elevated" else 1)
        if self.coef_factor * factor > recovery.max_coef_factor * (1 + 1e-9):
            return {}
        return changes if knobs.kl_coef else {"kl_coef": recovery.min_coef}

    def _reward_rise(self, history: History, *, recent: bool) -> float:
        """Standard errors by which the newest rewards exceed those just before, or the first."""
        span = self.config.table.reward_flat_checks * self.config.table.check_steps
        values = history["reward"].values
        if len(values) < 2 * span:
            return -math.inf if recent else math.inf  # Too early to call it surging or stuck.
        old, new = values[-2 * span : -span] if recent else values[:span], values[-span:]
        error = math.sqrt((variance(old) + variance(new)) / span)
        rise = fmean(new) - fmean(old)
        return rise / error if error else math.copysign(math.inf, rise) if rise else 0.0


def _raises(rule: str) -> bool:
    remedy = rule_named(rule).remedy
    return remedy is not None and remedy.when == "within_ceiling"
