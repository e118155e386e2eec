"""Held-out scores that fall. They are measured seldom, so a few values must do."""

import math
from bisect import bisect_right
from typing import NamedTuple

from autotune.watchdog.history import Track
from autotune.watchdog.noise import median, sampling_error, wobble
from autotune.watchdog.rules.base import Cause, Check, Rule
from autotune.watchdog.rules.collapse import stake
from autotune.watchdog.rules.text import FAULTS, is_degenerate
from autotune.watchdog.verdict import Severity, Verdict
from autotune.watchdog.view import RunView


class Decline(NamedTuple):
    best: float
    now: float
    share: float
    """Of what there was to lose."""
    last_good_step: int


def score_falling(run: RunView) -> Verdict | None:
    errors = run.history["score_error"].last(8)
    decline = _decline(run, "score_falling", run.history["score"], max(errors, default=None))
    if decline is None:
        return None
    # Without a standard error, only a deep fall is taken for damage.
    sure = errors or decline.share >= run.config.detectors.collapse_share
    severity: Severity = "alarm" if sure else "warning"
    seen = f"validation score fell from {decline.best:.3g} to {decline.now:.3g}"
    evidence = {"before": decline.best, "after": decline.now, "share": decline.share}
    return run.verdict("score_falling", severity, seen, decline.last_good_step + 1, **evidence)


def reward_hacking(run: RunView) -> Verdict | None:
    decline = _decline(run, "reward_hacking", run.history["monitor_score"], None)
    if decline is None:
        return None
    since, scores = decline.last_good_step, run.history["score"]
    then = bisect_right(scores.steps, since) - 1
    errors = run.history["score_error"].last(1) or [0.0]
    scored_higher = then >= 0 and scores.values[-1] > scores.values[then] + errors[0]
    if not (scored_higher or run.reward_rose(since) or "reward_hacking" in run.standing):
        return None
    seen = (
        f"the reward rose while the independent score fell from {decline.best:.3g} to "
        f"{decline.now:.3g}"
    )
    return run.verdict(
        "reward_hacking", "alarm", seen, since + 1, before=decline.best, after=decline.now
    )


def rewarded_degeneration(run: RunView) -> Verdict | None:
    history, table, reward = run.history, run.config.table, run.checked("reward")
    if reward is None or reward <= min(table.reward_hacking, history["reward"].first):
        return None
    for name in FAULTS:
        now = history[name].mean(table.check_steps)
        if now is not None and is_degenerate(name, start := history[name].first, now, run.config):
            seen = f"reward reached {reward:.3g} while {name} went from {start:.2f} to {now:.2f}"
            evidence = {"reward": reward, name: now}
            return run.breach("reward_hacking", seen, run.check_onset(name), **evidence)
    return None


def perplexity(run: RunView) -> Verdict | None:
    now, track = run.history.latest.perplexity, run.history["perplexity"]
    if now is None or len(track) < 2 or not now > run.config.table.perplexity_factor * track.first:
        return None
    seen = f"validation perplexity rose from {track.first:.3g} to {now:.3g}"
    return run.breach("perplexity", seen, track.steps[-2] + 1, start=track.first, perplexity=now)


def _decline(run: RunView, rule: str, track: Track, error: float | None) -> Decline | None:
    values, config = track.last(64), run.config.detectors
    if len(values) < 2 or values[-1] >= max(values):
        return None
    steps, top = track.steps[-len(values) :], values.index(max(values))
    best, now = values[top], values[-1]
    if error is None:
        # One high value among several may be luck.
        best = max(median(values[max(0, top - 1) : top + 2]), values[0] if top == 0 else -math.inf)
        error = wobble(values)
        # 3 right answers of 30 falling to 1 is luck.
        peak = values[top]
        if peak - now < 3 * math.sqrt(2) * sampling_error(values, (peak + now) / 2):
            return None
    at_stake = stake(best, track.first, error, values[: top + 1])
    if at_stake <= 0:
        return None
    need = config.falling_share * at_stake * (0.7 if rule in run.standing else 1)
    need = max(need, config.sigmas * error)
    twice = len(values) - top > 2 and best - max(values[-2:]) > need
    once = best - now > need * (1 if run.history["score_error"] and rule != "reward_hacking" else 2)
    if not (once or twice):
        return None
    good = max(i for i, value in enumerate(values) if best - value <= need / 3)
    return Decline(values[top], now, (best - now) / at_stake, steps[good])


SETBACKS = (
    Rule("score_falling", Check(score_falling, ("score",)), after_update=True),
    Rule(
        "reward_hacking",
        Check(reward_hacking, ("monitor_score",)),
        Check(rewarded_degeneration, ("reward",)),
        advice="inspect the samples and the reward",
        cause=Cause(
            "The policy found a way to be rewarded without doing the task",
            ("kl",),
            "Read its responses, and close the gap in the reward.",
        ),
        rolls_back=True,
        after_update=True,
        drift=True,
    ),
    Rule("perplexity", row=Check(perplexity, ("perplexity",)), rolls_back=True, after_update=True),
)
