"""Text that has become repetitive, too certain, or the same whatever the prompt."""

from bisect import bisect_right

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.noise import mean, noise
from autotune.watchdog.rules.base import Cause, Check, Remedy, Rule
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView
from trainer.knobs import Knobs

FAULTS = {"repetition": "repetitive", "diversity": "the same whatever the prompt"}


def degenerate_text(run: RunView) -> Verdict | None:
    config = run.config.detectors
    for name, fault in FAULTS.items():
        track = run.history[name]
        if len(track) < 3:
            continue
        # Only the first record is sure to show the starting model. Later ones steady it, if sound.
        first, early = track.first, mean(track.values[: min(4, len(track) - 2)])
        if name == "repetition":
            start = max(first, early) if early < first + config.repetition / 2 else first
            margin = config.repetition
        else:
            start = min(first, early) if early > first / 2 else first
            margin = (config.diversity - 1) * start
        if margin == 0 or _found_healthy(run, name, start, margin):
            continue
        moved = [(value - start) / margin for value in track.last(2)]
        old = run.standing.get("degenerate_text")
        if old and (mean(track.last(4)) - start) / margin >= 0.5:
            return old
        if min(moved) < 1:
            continue
        sound = len(track) - 2
        while sound > 1 and (track.values[sound - 1] - start) / margin > 0.25:
            sound -= 1
        if sound >= 8 and min(moved) * abs(margin) < config.sigmas / 2 * noise(
            track.values[:sound]
        ):
            continue
        now = mean(track.last(2))
        seen = f"the text is {fault}: {name} went from {start:.2f} to {now:.2f}"
        onset = track.steps[sound]
        return run.verdict("degenerate_text", "alarm", seen, onset, before=start, after=now)
    return None


def _found_healthy(run: RunView, name: str, start: float, margin: float) -> bool:
    """Whether the newest validation saw such text and passed it, as it does right answers."""
    healthy, track = run.history["healthy"], run.history[name]
    if not healthy or not healthy.values[-1]:
        return False
    then = track.values[max(bisect_right(track.steps, healthy.steps[-1]) - 1, 0)]
    return (then - start) / margin >= 0.8


def is_degenerate(measure: str, start: float, now: float, config: WatchdogConfig) -> bool:
    """Whether `repetition` or `diversity` has moved far enough from the starting model's."""
    if measure == "repetition":
        return now > start + config.detectors.repetition
    return now < start * config.detectors.diversity


def entropy_low(run: RunView) -> Verdict | None:
    entropy, table = run.checked("entropy"), run.config.table
    if entropy is None or entropy >= max(table.entropy_note, table.entropy_low):
        return None
    limit = table.entropy_low if entropy < table.entropy_low else table.entropy_note
    return run.breach("entropy_low", f"entropy was {entropy:.3g}, below {limit:g}", entropy=entropy)


def _entropy_bonus(knobs: Knobs, config: WatchdogConfig, verdict: Verdict) -> dict[str, float]:
    if verdict.evidence["entropy"] >= config.table.entropy_low:
        return {}
    return {"entropy_coef": max(knobs.entropy_coef, config.table.entropy_coef)}


ENTROPY_LOW = Rule(
    "entropy_low", row=Check(entropy_low, ("entropy",)), remedy=Remedy(_entropy_bonus)
)
DEGENERATE_TEXT = Rule(
    "degenerate_text",
    Check(degenerate_text, tuple(FAULTS)),
    cause=Cause("The policy drifted into text that says nothing", ("lr", "kl")),
    about_text=True,
    drift=True,
    foretells_collapse=True,
    ruins=True,
)
