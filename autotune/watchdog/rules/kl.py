"""The table's rows about reference KL."""

import math

from autotune.watchdog.rules.base import Check, Remedy, Rule
from autotune.watchdog.verdict import Verdict, apart, without_noise
from autotune.watchdog.view import RunView

_MUST_BE_FINITE = ("kl", "entropy", "policy_loss", "update_kl")


def critical(run: RunView) -> Verdict | None:
    for name in _MUST_BE_FINITE:
        value = getattr(run.history.latest, name)
        if value is not None and not math.isfinite(value):
            return run.breach("kl_critical", f"{name} is not finite", **{name: value})
    return run.above("kl_critical", "kl", "mean KL", run.check_onset("kl"))


def runaway(run: RunView) -> Verdict | None:
    kl, table = run.checked("kl"), run.config.table
    checks, size = 0, table.check_steps
    while kl is not None and checks < 2 * table.kl_runaway_checks:
        if (run.history["kl"].mean(size, skip=checks * size) or 0) <= table.kl_runaway:
            break
        checks += 1
    if kl is None or checks < table.kl_runaway_checks:
        return None
    now, limit = apart(kl, table.kl_runaway)
    seen = f"KL stayed above {limit} for {checks} checks, and is {now}"
    return run.breach("kl_runaway", seen, kl=kl, checks=checks)


def high(run: RunView) -> Verdict | None:
    return run.above("kl_high", "kl", "mean KL") or run.above("kl_elevated", "kl", "mean KL")


def low(run: RunView) -> Verdict | None:
    kl, limit = run.checked("kl"), run.config.table.kl_low
    if kl is None or kl >= limit or not run.warmed_up:
        return None
    seen = "mean KL was {}, below {}".format(*apart(without_noise(kl), limit))
    return run.breach("kl_low", seen, kl=kl)


def unsteady(run: RunView) -> Verdict | None:
    kl, table = run.checked("kl"), run.config.table
    if kl is None or kl <= table.kl_unsteady:
        return None
    spread = math.dist(run.history["kl"].last(table.check_steps), [kl] * table.check_steps)
    if (spread := spread / math.sqrt(table.check_steps)) <= table.kl_unsteady_spread:
        return None
    seen = f"mean KL was {kl:.3g}, and it varied by {spread:.2g} between steps"
    return run.breach("kl_unsteady", seen, kl=kl, spread=spread)


def variance(run: RunView) -> Verdict | None:
    return run.above("kl_variance", "kl_variance", "the variance of KL between responses")


def _scaled(knob: str, factor: str) -> Remedy:
    return lambda k, config, _: {knob: getattr(k, knob) * getattr(config.table, factor)}


def _raised(name: str) -> Rule:
    return Rule(name, row=Check(high, ("kl",)), remedy=_scaled("kl_coef", f"{name}_factor"))


CRITICAL = Rule("kl_critical", row=Check(critical, _MUST_BE_FINITE), rolls_back=True)
BANDS = (
    Rule(
        "kl_runaway",
        row=Check(runaway, ("kl",)),
        remedy=lambda *_: {"kl_controller": "fixed"},
        stops=lambda seen, config: seen.evidence["checks"] >= 2 * config.table.kl_runaway_checks,
    ),
    _raised("kl_high"),
    _raised("kl_elevated"),
    Rule("kl_low", row=Check(low, ("kl",)), remedy=_scaled("kl_target", "kl_low_factor")),
    Rule("kl_unsteady", row=Check(unsteady, ("kl",)), remedy=_scaled("lr", "kl_unsteady_factor")),
    Rule(
        "kl_variance",
        row=Check(variance, ("kl_variance",)),
        remedy=lambda *_: {"kl_estimator": "k3+"},
    ),
)
