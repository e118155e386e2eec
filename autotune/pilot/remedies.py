"""What each rule changes: one line a rule."""

from collections.abc import Callable, Set
from dataclasses import dataclass, replace

from autotune.pilot.actions import Changes
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.verdict import Verdict
from trainer.interface import Knobs


@dataclass(frozen=True)
class Remedy:
    change: Callable[[Knobs, WatchdogConfig], Changes]
    signal: str | None = None
    """The signal that shows whether it helped."""
    sign: int = 1
    """The way in which that signal should move."""


def _rework(knobs: Knobs, config: WatchdogConfig) -> Changes:
    epochs = max(knobs.epochs, min(knobs.epochs + 1, config.table.max_epochs))
    return {"lr": knobs.lr * config.table.reward_flat_factor, "epochs": epochs}


def _slower(knobs: Knobs, config: WatchdogConfig) -> Changes:
    return {"lr": knobs.lr * config.recovery.lr_factor}


ADJUSTMENTS = {
    "kl_high": Remedy(lambda k, c: {"kl_coef": k.kl_coef * c.table.kl_high_factor}, "kl", -1),
    "kl_elevated": Remedy(
        lambda k, c: {"kl_coef": k.kl_coef * c.table.kl_elevated_factor}, "kl", -1
    ),
    "kl_runaway": Remedy(lambda k, c: {"kl_controller": "fixed"}, "kl", -1),
    "kl_low": Remedy(lambda k, c: {"kl_target": k.kl_target * c.table.kl_low_factor}, "reward"),
    "kl_unsteady": Remedy(lambda k, c: {"lr": k.lr * c.table.kl_unsteady_factor}, "reward"),
    "kl_variance": Remedy(lambda k, c: {"kl_estimator": "k3+"}, "reward"),
    "entropy_low": Remedy(
        lambda k, c: {"entropy_coef": max(k.entropy_coef, c.table.entropy_coef)}, "reward"
    ),
    "reward_flat": Remedy(_rework, "reward"),
    "critic_diverged": Remedy(lambda k, c: {"algorithm": "grpo"}),
    # Early signs of steps that are too large. They matter where no step guard is at work.
    "gradient_explosion": Remedy(_slower, "grad_norm", -1),
    "entropy_rising": Remedy(_slower, "entropy", -1),
    "kl_negative": Remedy(_slower, "kl"),
}

TABLE_ROLLBACKS = frozenset(
    {"kl_critical", "collapse", "reward_variance", "reward_hacking", "perplexity"}
)
"""The rows whose literal remedy is a rollback."""

_ADVICE = {
    "reward_variance": "inspect the reward model",
    "reward_hacking": "inspect the samples and the reward",
    "engine_gap": "check that the engine and the trainer use the same weights and precision",
}

_DRIFT = frozenset({"degenerate_text", "reward_hacking"})


def with_advice(verdict: Verdict) -> Verdict:
    advice = _ADVICE.get(verdict.rule)
    return replace(verdict, seen=f"{verdict.seen} ({advice})") if advice else verdict


def after_rollback(rules: Set[str], knobs: Knobs, config: WatchdogConfig) -> Changes:
    """The remedy that fits the rules that fired together. Applied again, it compounds."""
    recovery = config.recovery
    if "critic_diverged" in rules and knobs.algorithm == "ppo":
        return ADJUSTMENTS["critic_diverged"].change(knobs, config)
    if rules & _DRIFT:
        # The reward itself leads the policy astray, so only a shorter leash helps.
        coef = max(knobs.kl_coef * recovery.drift_factor, recovery.drift_min_coef)
    else:
        coef = max(knobs.kl_coef * config.table.collapse_factor, recovery.min_coef)
    return {**_slower(knobs, config), "kl_coef": coef}
