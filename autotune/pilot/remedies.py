"""What the rules' records mean for the knobs."""

import math
from collections.abc import Set
from dataclasses import replace

from autotune.pilot.actions import Changes
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import rule_named
from autotune.watchdog.rules.base import slower
from autotune.watchdog.verdict import Verdict
from trainer.algorithms.registry import algorithm_named
from trainer.knobs import Knobs

_NEAR_TARGET = 1.5


def changes(verdict: Verdict, knobs: Knobs, config: WatchdogConfig) -> Changes:
    remedy = rule_named(verdict.rule).remedy
    return remedy.change(knobs, config, verdict) if remedy else {}


def is_held(verdict: Verdict, knobs: Knobs) -> bool:
    """Whether a row objects to a level of KL that the `hold` controller keeps on purpose."""
    row = rule_named(verdict.rule).row
    if knobs.kl_controller != "hold" or row is None or "kl" not in row.needs:
        return False
    return verdict.evidence.get("kl", math.inf) < _NEAR_TARGET * knobs.kl_target


def with_advice(verdict: Verdict) -> Verdict:
    advice = rule_named(verdict.rule).advice
    return replace(verdict, seen=f"{verdict.seen} ({advice})") if advice else verdict


def after_rollback(
    rules: Set[str], knobs: Knobs, config: WatchdogConfig, kl: float | None
) -> Changes:
    """The remedy that fits the rules that fired together. Applied again, it compounds."""
    recovery = config.recovery
    if "critic_diverged" in rules and algorithm_named(knobs.algorithm).needs_critic:
        return changes(Verdict("critic_diverged", 0, "note", ""), knobs, config)
    if knobs.kl_controller == "hold":
        reached = min(knobs.kl_target, max(kl or knobs.kl_target, knobs.kl_target / 4))
        return {**slower(knobs, config), "kl_target": reached / 2}
    if any(rule_named(name).drift for name in rules):
        coef = max(knobs.kl_coef * recovery.drift_factor, recovery.drift_min_coef)
    else:
        coef = max(knobs.kl_coef * config.table.collapse_factor, recovery.min_coef)
    return {**slower(knobs, config), "kl_coef": coef}
