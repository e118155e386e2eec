"""In `auto`: whether a breach or an early sign is worth changing a knob for, and if it helped."""

import math
from statistics import fmean, variance

from autotune.pilot.actions import Action, Changes, act, note
from autotune.pilot.memory import Memory, Probation
from autotune.pilot.remedies import ADJUSTMENTS, TABLE_ROLLBACKS
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.history import History
from autotune.watchdog.verdict import Verdict
from trainer.interface import Knobs

RAISES = ("kl_high", "kl_elevated")
_RETIRED_PROBATIONS = 8
"""A remedy that was taken back is not tried again for this many probations."""


def adjustment(
    verdict: Verdict, knobs: Knobs, history: History, config: WatchdogConfig, memory: Memory
) -> Changes:
    """The changes that a verdict deserves now, which are usually none."""
    rule = verdict.rule
    if rule not in ADJUSTMENTS or verdict.step < memory.quiet_until.get(rule, 0):
        return {}
    changes = ADJUSTMENTS[rule].change(knobs, config)
    if rule in RAISES:
        return _raise(rule, changes, knobs, config, memory)
    if rule == "critic_diverged":
        return changes
    if verdict.severity != "note":
        return changes if history.latest.update_kl is None else {}
    if rule == "kl_low":
        surging = _reward_rise(history, config, recent=True) > config.detectors.sigmas
        return changes if surging and knobs.kl_controller != "fixed" else {}
    if rule == "entropy_low" and verdict.evidence["entropy"] >= config.table.entropy_low:
        return {}
    # The other rows are breached by most healthy runs. They are worth a try, one at a time, only
    # on a run that has not learned.
    stuck = _reward_rise(history, config, recent=False) < 1
    busy = any(trial.rule not in RAISES for trial in memory.probations)
    return changes if stuck and not busy else {}


def grave_breach(
    verdicts: list[Verdict], history: History, config: WatchdogConfig, memory: Memory
) -> Verdict | None:
    """A row that the table would roll back for, where the training reward does not excuse it."""
    for verdict in verdicts:
        # The variance of a reward is a matter of its scale, which no rollback changes.
        grave = verdict.rule in TABLE_ROLLBACKS - {"reward_variance"} and verdict.severity == "note"
        due = verdict.step >= memory.quiet_until.get("breach", 0)
        if grave and due and _reward_rise(history, config, recent=False) < 1:
            memory.quiet_until["breach"] = verdict.step + 2 * config.recovery.cooldown_steps
            return verdict
    return None


def begin(
    action: Action, knobs: Knobs, history: History, config: WatchdogConfig, memory: Memory
) -> None:
    """Start an adjustment's cooldown and its probation."""
    rule, step, recovery = action.incident.rule, action.incident.step, config.recovery
    remedy = ADJUSTMENTS[rule]
    memory.quiet_until[rule] = step + recovery.cooldown_steps
    if rule in RAISES:
        memory.coef_factor *= getattr(config.table, f"{rule}_factor")
        memory.quiet_until["kl_elevated"] = step + recovery.cooldown_steps
    if "lr" in action.changes:
        memory.lr_ceiling = action.changes["lr"]
    before = history[remedy.signal].last(config.table.check_steps) if remedy.signal else []
    if before:
        memory.probations.append(
            Probation(
                rule=rule,
                step=step,
                due_step=step + recovery.probation_steps,
                signal=remedy.signal,
                sign=remedy.sign,
                before=fmean(before),
                previous=knobs,
                knobs=list(action.changes),
            )
        )


def conclude(
    trial: Probation, knobs: Knobs, history: History, config: WatchdogConfig, memory: Memory
) -> Action:
    """Say whether a remedy helped, and take back an adjustment that did not."""
    step = history.latest.step
    if trial.signal is None:
        seen = f"the rollback at step {trial.step} worked: no alarm in {step - trial.step} steps"
        return note(Verdict(trial.rule, step, "note", seen))
    now = fmean(history[trial.signal].last(config.table.check_steps))
    name = {"kl": "KL", "grad_norm": "the gradient norm"}.get(trial.signal, trial.signal)
    helped = (now - trial.before) * trial.sign > 0
    seen = (
        f"the change at step {trial.step} {'worked' if helped else 'did not help'}: "
        f"{name} went from {trial.before:.3g} to {now:.3g}"
    )
    verdict = Verdict(trial.rule, step, "note", seen, {"before": trial.before, "after": now})
    if helped or trial.rule in RAISES:
        return note(verdict)  # A raise that did not help is escalated by the next check.
    memory.quiet_until[trial.rule] = step + _RETIRED_PROBATIONS * config.recovery.probation_steps
    changes = {name: getattr(trial.previous, name) for name in trial.knobs}
    if "lr" in changes:
        memory.lr_ceiling = changes["lr"]
    return act(verdict, "adjust", "took it back", knobs, changes)


def relax(knobs: Knobs, history: History, config: WatchdogConfig, memory: Memory) -> Action | None:
    """Give back a part of the raises once KL is in its band again."""
    step, table = history.latest.step, config.table
    kl = history["kl"].mean(table.check_steps)
    if memory.coef_factor <= 1 or step < memory.quiet_until.get("kl_elevated", 0):
        return None
    if kl is None or kl >= min(table.kl_elevated, table.kl_high):
        return None
    factor = min(table.kl_elevated_factor, memory.coef_factor)
    memory.coef_factor /= factor
    memory.quiet_until["kl_elevated"] = step + config.recovery.cooldown_steps
    verdict = Verdict("kl_relaxed", step, "note", f"mean KL is back at {kl:.3g}", {"kl": kl})
    return act(verdict, "adjust", "", knobs, {"kl_coef": knobs.kl_coef / factor})


def _raise(
    rule: str, changes: Changes, knobs: Knobs, config: WatchdogConfig, memory: Memory
) -> Changes:
    # `kl_elevated` must leave room for one `kl_high`, or passing that limit would do nothing.
    factor = config.table.kl_high_factor
    if rule == "kl_elevated":
        factor *= config.table.kl_elevated_factor
    if memory.coef_factor * factor > config.recovery.max_coef_factor * (1 + 1e-9):
        return {}
    return changes if knobs.kl_coef else {"kl_coef": config.recovery.min_coef}


def _reward_rise(history: History, config: WatchdogConfig, *, recent: bool) -> float:
    """Standard errors by which the newest rewards exceed those just before, or the first ones."""
    span = config.table.reward_flat_checks * config.table.check_steps
    values = history["reward"].values
    if len(values) < 2 * span:
        return -math.inf if recent else math.inf  # Too early to call it either surging or stuck.
    old, new = values[-2 * span : -span] if recent else values[:span], values[-span:]
    error = math.sqrt((variance(old) + variance(new)) / span)
    rise = fmean(new) - fmean(old)
    return rise / error if error else math.copysign(math.inf, rise) if rise else 0.0
