"""What is done about the monitoring table's rows."""

from dataclasses import replace

from autotune.pilot.actions import Changes
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules import rule_named
from autotune.watchdog.verdict import Verdict
from trainer.knobs import Knobs

_MOST_RAISE = 4.0
"""In `auto`, the most that raises of the KL coefficient multiply to."""


def remedy(verdict: Verdict, knobs: Knobs, config: WatchdogConfig) -> Changes:
    """The row's own, which `table` mode always applies."""
    cure = rule_named(verdict.rule).remedy
    return cure(knobs, config, verdict) if cure else {}


def judged_remedy(verdict: Verdict, knobs: Knobs, config: WatchdogConfig, raised: float) -> Changes:
    """Healthy runs breach most rows, so `auto` acts on two. `raised` is by earlier breaches."""
    room = raised * config.table.kl_high_factor <= _MOST_RAISE and knobs.kl_controller != "hold"
    due = verdict.rule == "critic_diverged" or (verdict.rule == "kl_high" and room)
    return remedy(verdict, knobs, config) if due else {}


def is_on_purpose(verdict: Verdict, knobs: Knobs) -> bool:
    """Whether a row objects to a level of KL that the `hold` controller was asked to keep."""
    row = rule_named(verdict.rule).row
    held = knobs.kl_controller == "hold" and row is not None and "kl" in row.needs
    return held and verdict.evidence.get("kl", knobs.kl_target * 2) < knobs.kl_target * 2


def with_advice(verdict: Verdict) -> Verdict:
    advice = rule_named(verdict.rule).advice
    return replace(verdict, seen=f"{verdict.seen} ({advice})") if advice else verdict
