"""Another trainer's validation sets, each weighed by its own noise, which no log states."""

import math
from typing import NamedTuple

from autotune.watchdog.history import History, Track
from autotune.watchdog.noise import median, sampling_error, wobble
from autotune.watchdog.rules.base import Check, Rule
from autotune.watchdog.rules.collapse import stake
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

LEAST_SHARE = 0.15
_UNKNOWN_ERROR = 0.1
"""As a share of the score, where there are too few values to show their noise."""


class SetChange(NamedTuple):
    name: str
    best: float
    now: float
    sigmas: float
    share: float
    """Of what there was to lose."""
    last_good_step: int
    twice: bool = False
    """Whether the value before had fallen too."""


def set_falling(run: RunView) -> Verdict | None:
    """An alarm if the sets fell as a whole, and a warning if one fell while the others held."""
    history, sigmas = run.history, run.config.detectors.sigmas
    if history["score_error"] and len(history.sets) < 2:
        return None
    changes = set_changes(history)
    held = 0.7 if "validation_falling" in run.standing else 1
    # A set that is measured more exactly has more say, as its changes are more sigmas.
    agreeing = [c for c in changes if c.sigmas > sigmas / 2 and c.share > LEAST_SHARE / 3]
    as_a_whole = 2 * len(agreeing) > len(changes)
    # One low value of one set often comes straight back.
    backed = [change for change in changes if change.twice or len(agreeing) > 1]
    fallen = [c for c in backed if c.sigmas > held * sigmas and c.share >= held * LEAST_SHARE]
    if not fallen or (len(changes) == 1 and _has_alarm(run)):
        return None
    falls = ", and ".join(f"{c.name} from {c.best:.3g} to {c.now:.3g}" for c in fallen[:3])
    worst = max(fallen, key=lambda change: change.sigmas)
    return run.verdict(
        "validation_falling",
        "alarm" if as_a_whole else "warning",
        f"validation fell: {falls}",
        min(change.last_good_step for change in fallen) + 1,
        before=worst.best,
        after=worst.now,
        share=median([change.share for change in changes]),
    )


def set_changes(history: History) -> list[SetChange]:
    """Each set's newest value against the best level that it held."""
    tracks = history.sets or {"the score": history["score"]}
    return [_change(name, track) for name, track in tracks.items() if len(track) > 1]


def _has_alarm(run: RunView) -> bool:
    return "score_falling" in run.standing and run.standing["score_falling"].severity == "alarm"


def _change(name: str, track: Track) -> SetChange:
    values, steps = track.last(64), track.steps[-64:]
    past, now = values[:-1], values[-1]
    # One high value among several may be luck.
    size = min(3, len(past))
    best = max(median(past[at : at + size]) for at in range(len(past) - size + 1))
    if now >= best:
        return SetChange(name, best, now, 0.0, 0.0, steps[-1])
    error = max(wobble(values), sampling_error(values, (best + now) / 2))
    error = error or _UNKNOWN_ERROR * max(abs(best), abs(now))
    at_stake = stake(best, track.first, error, past)
    good = max(step for step, value in zip(steps, past, strict=False) if value >= best - 2 * error)
    sigmas = (best - now) / (error * math.sqrt(1 + 1 / size))
    share = (best - now) / at_stake if at_stake > 0 else 0
    twice = best - past[-1] >= max(2 * error, 0.1 * at_stake)
    return SetChange(name, best, now, sigmas, share, good, twice)


SET_FALLING = Rule(
    "validation_falling",
    Check(set_falling, ("score", "reward")),
    after_update=True,
    logs_only=True,
)
