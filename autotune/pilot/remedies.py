"""What the rules' records mean for the knobs."""

from collections.abc import Set
from dataclasses import replace

from autotune.pilot.actions import Changes
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import rule_named
from autotune.watchdog.rules.base import slower
from autotune.watchdog.verdict import Verdict
from trainer.algorithms.registry import algorithm_named
from trainer.interface import Knobs


def changes(verdict: Verdict, knobs: Knobs, config: WatchdogConfig) -> Changes:
    remedy = rule_named(verdict.rule).remedy
    return remedy.change(knobs, config, verdict) if remedy else {}


def with_advice(verdict: Verdict) -> Verdict:
    advice = rule_named(verdict.rule).advice
    return replace(verdict, seen=f"{verdict.seen} ({advice})") if advice else verdict


def after_rollback(rules: Set[str], knobs: Knobs, config: WatchdogConfig) -> Changes:
    """The remedy that fits the rules that fired together. Applied again, it compounds."""
    recovery = config.recovery
    if "critic_diverged" in rules and algorithm_named(knobs.algorithm).needs_critic:
        return changes(Verdict("critic_diverged", 0, "note", ""), knobs, config)
    if any(rule_named(name).drift for name in rules):
        coef = max(knobs.kl_coef * recovery.drift_factor, recovery.drift_min_coef)
    else:
        coef = max(knobs.kl_coef * config.table.collapse_factor, recovery.min_coef)
    return {**slower(knobs, config), "kl_coef": coef}
