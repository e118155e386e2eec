"""The table's rows about the spread and the progress of the reward."""

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules.base import Check, Rule
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView
from trainer.knobs import Knobs


def variance(run: RunView) -> Verdict | None:
    name = "reward_variance"
    return run.above(name, name, "the variance of the raw reward", run.check_onset(name))


def flat(run: RunView) -> Verdict | None:
    table, track = run.config.table, run.history["reward"]
    span = table.reward_flat_checks * table.check_steps
    if run.checked("reward") is None or len(track) % span:
        return None
    now, before = track.mean(span), track.mean(span, skip=span)
    if now is None or before is None or now > before:
        return None
    steps = track.steps[-1] - track.steps[-span - 1]
    seen = f"mean reward went from {before:.3g} to {now:.3g} over {steps} steps"
    return run.breach("reward_flat", seen, before=before, reward=now)


def _rework(knobs: Knobs, config: WatchdogConfig, _: Verdict) -> dict[str, float]:
    epochs = max(knobs.epochs, min(knobs.epochs + 1, config.table.max_epochs))
    return {"lr": knobs.lr * config.table.reward_flat_factor, "epochs": epochs}


FLAT = Rule("reward_flat", row=Check(flat, ("reward",)), remedy=_rework)
VARIANCE = Rule(
    "reward_variance",
    row=Check(variance, ("reward_variance",)),
    advice="inspect the reward model",
    rolls_back=True,
)
