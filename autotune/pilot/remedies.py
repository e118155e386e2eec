"""What the rules' records mean for the knobs."""

from collections.abc import Set
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from autotune.pilot.actions import Changes
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import RULES, rule_named
from autotune.watchdog.rules.base import slower
from autotune.watchdog.verdict import Verdict
from trainer.interface import Knobs

_ANY = Verdict("", 0, "note", "", {"entropy": 0.0})
ADJUSTMENTS: dict[str, Any] = {
    name: SimpleNamespace(
        change=lambda k, c, r=rule.remedy: r.change(k, c, _ANY),
        signal=rule.remedy.signal,
        sign=rule.remedy.sign,
    )
    for name, rule in RULES.items()
    if rule.remedy and not rule.rolls_back
}
TABLE_ROLLBACKS = frozenset(name for name, rule in RULES.items() if rule.rolls_back)


def changes(verdict: Verdict, knobs: Knobs, config: WatchdogConfig) -> Changes:
    remedy = rule_named(verdict.rule).remedy
    return remedy.change(knobs, config, verdict) if remedy else {}


def with_advice(verdict: Verdict) -> Verdict:
    advice = rule_named(verdict.rule).advice
    return replace(verdict, seen=f"{verdict.seen} ({advice})") if advice else verdict


def after_rollback(rules: Set[str], knobs: Knobs, config: WatchdogConfig) -> Changes:
    """The remedy that fits the rules that fired together. Applied again, it compounds."""
    recovery = config.recovery
    if "critic_diverged" in rules and knobs.algorithm == "ppo":
        return changes(Verdict("critic_diverged", 0, "note", ""), knobs, config)
    if any(rule_named(name).drift for name in rules):
        coef = max(knobs.kl_coef * recovery.drift_factor, recovery.drift_min_coef)
    else:
        coef = max(knobs.kl_coef * config.table.collapse_factor, recovery.min_coef)
    return {**slower(knobs, config), "kl_coef": coef}
