"""Held-out scores that fall. They are measured seldom, so a few values must do."""

import math
from bisect import bisect_right
from typing import NamedTuple

from autotune.watchdog.detectors.reward import stake
from autotune.watchdog.detectors.scene import Scene
from autotune.watchdog.history import Track
from autotune.watchdog.noise import median, noise
from autotune.watchdog.verdict import Severity, Verdict


class Decline(NamedTuple):
    best: float
    now: float
    share: float
    """Of what there was to lose."""
    last_good_step: int


def score_falling(scene: Scene) -> Verdict | None:
    errors = scene.history["score_error"].last(8)
    decline = _decline(scene, "score_falling", scene.history["score"], max(errors, default=None))
    if decline is None:
        return None
    # Without a standard error, only a deep fall is taken for damage.
    sure = errors or decline.share >= scene.config.collapse_share
    severity: Severity = "alarm" if sure else "warning"
    seen = f"validation score fell from {decline.best:.3g} to {decline.now:.3g}"
    onset = decline.last_good_step + 1
    return scene.verdict(
        "score_falling",
        severity,
        seen,
        onset,
        before=decline.best,
        after=decline.now,
        share=decline.share,
    )


def reward_hacking(scene: Scene) -> Verdict | None:
    decline = _decline(scene, "reward_hacking", scene.history["monitor_score"], None)
    if decline is None:
        return None
    since, scores = decline.last_good_step, scene.history["score"]
    then = bisect_right(scores.steps, since) - 1
    errors = scene.history["score_error"].last(1) or [0.0]
    scored_higher = then >= 0 and scores.values[-1] > scores.values[then] + errors[0]
    if not (scored_higher or scene.reward_rose(since) or "reward_hacking" in scene.standing):
        return None
    seen = (
        f"the reward rose while the independent score fell from {decline.best:.3g} to "
        f"{decline.now:.3g}"
    )
    return scene.verdict(
        "reward_hacking", "alarm", seen, since + 1, before=decline.best, after=decline.now
    )


def _decline(scene: Scene, rule: str, track: Track, error: float | None) -> Decline | None:
    values, config = track.last(64), scene.config
    if len(values) < 2 or values[-1] >= max(values):
        return None
    steps, top = track.steps[-len(values) :], values.index(max(values))
    best, now = values[top], values[-1]
    if error is None:
        # One high value among several may be luck.
        best = max(median(values[max(0, top - 1) : top + 2]), values[0] if top == 0 else -math.inf)
        error = _wobble(values)
    at_stake = stake(best, track.first, error, values[: top + 1])
    if at_stake <= 0:
        return None
    need = config.falling_share * at_stake * (0.7 if rule in scene.standing else 1)
    need = max(need, config.sigmas * error)
    twice = len(values) - top > 2 and best - max(values[-2:]) > need
    once = best - now > need * (
        1 if scene.history["score_error"] and rule != "reward_hacking" else 2
    )
    if not (once or twice):
        return None
    good = max(i for i, value in enumerate(values) if best - value <= need / 3)
    return Decline(values[top], now, (best - now) / at_stake, steps[good])


def _wobble(values: list[float]) -> float:
    """The noise in a short series, from its bends, of which one sharp fall makes only two."""
    if len(values) < 6:
        return 0.0
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    return min(median(bends) / (0.6745 * math.sqrt(6)), noise(values))
