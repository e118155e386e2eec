"""Held-out scores that fall. They are measured seldom, so a few values must do."""

import math
from bisect import bisect_left

from autotune.watchdog.change import FEW, RECENT, Change, lasting_change
from autotune.watchdog.history import History, Track
from autotune.watchdog.noise import bend_noise, mean, noise, sampling_error
from autotune.watchdog.rules.base import Cause, Check, Rule
from autotune.watchdog.rules.collapse import MATERIAL, gained, share_of
from autotune.watchdog.rules.text import FAULTS, is_degenerate
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView

SET_SHARE = 0.15
"""The share of one validation set's score that is worth a word. It is measured more exactly than
a training reward, and is what the run is for."""
_UNKNOWN_ERROR = 0.05
"""The standard error of a score, as a share of it, while nothing shows it."""


def score_falling(run: RunView) -> Verdict | None:
    history = run.history
    fall = _fall(run, "score_falling", history["score"], MATERIAL, history["score_error"].last(1))
    return fall and run.changed("score_falling", "alarm", "validation score", fall)


def reward_hacking(run: RunView) -> Verdict | None:
    history = run.history
    fall = _fall(run, "reward_hacking", history["monitor_score"], MATERIAL, [])
    paid = fall and (gained(history["reward"], fall) or gained(history["score"], fall))
    if not (fall and (paid or "reward_hacking" in run.standing)):
        return None
    what = "the reward rose while the independent score"
    return run.changed("reward_hacking", "alarm", what, fall)


def set_falling(run: RunView) -> Verdict | None:
    """An alarm if most sets fell, and a warning if one fell while the others held."""
    sets = validation_sets(run.history)
    if len(sets) == 1 and (run.history["score_error"] or "score_falling" in run.standing):
        return None
    falls = {name: _fall(run, f"score/{name}", sets[name], SET_SHARE, []) for name in sets}
    if not any(falls.values()):
        return None
    # Once one set has clearly fallen, less proof shows that another agrees.
    for name, track in sets.items():
        need, sigmas = share_of(track, SET_SHARE), run.config.detectors.sigmas / 2
        falls[name] = falls[name] or lasting_change(
            track, need, sigmas, fewest=1, error=value_error(track)
        )
    fallen = {name: fall for name, fall in falls.items() if fall}
    first = min(fallen.values(), key=lambda fall: fall.onset)
    return run.verdict(
        "validation_falling",
        "alarm" if 2 * len(fallen) > len(sets) else "warning",
        "validation fell: " + ", ".join(f"{name} {fall.span}" for name, fall in fallen.items()),
        first.onset,
        before=first.before,
        after=first.after,
    )


def validation_sets(history: History) -> dict[str, Track]:
    return history.sets or {"the score": history["score"]}


def value_error(track: Track) -> float:
    """The standard error of one score: by the size of its set, and by how the scores scatter."""
    values = track.last(RECENT) or [0]
    scatter = min(bend_noise(values), noise(values)) if len(values) >= FEW else 0
    error = max(scatter, sampling_error(values, mean(values)))
    return error or _UNKNOWN_ERROR * max(map(abs, values))


def _fall(run: RunView, key: str, track: Track, share: float, errors: list[float]) -> Change | None:
    """One low score is enough if its standard error is stated, or if it has lost twice as much."""
    error = errors[0] if errors and errors[0] else value_error(track)
    if not errors and min(track.values, default=0) < 0:
        # A score that can be negative may lie near 0, and then its level says nothing of its scale.
        spread = math.sqrt(run.history["reward_variance"].mean(1) or 0)
        error = max(error, _UNKNOWN_ERROR * spread)
    fall = run.change(key, track, share_of(track, share), fewest=1 if errors else 2, error=error)
    deep = share_of(track, 2 * MATERIAL)
    fall = fall or run.change(f"{key} once", track, deep, fewest=1, error=error)
    # The harm was done at some time after the last sound validation.
    return fall and fall._replace(onset=track.steps[bisect_left(track.steps, fall.onset) - 1] + 1)


def rewarded_degeneration(run: RunView) -> Verdict | None:
    history, table, reward = run.history, run.config.table, run.checked("reward")
    if reward is None or reward <= min(table.reward_hacking, history["reward"].first):
        return None
    for name in FAULTS:
        now = history[name].mean(table.check_steps)
        if now is not None and is_degenerate(name, start := history[name].first, now):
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
    ),
    Rule("validation_falling", Check(set_falling, ("score",)), after_update=True, logs_only=True),
    Rule("perplexity", row=Check(perplexity, ("perplexity",)), rolls_back=True, after_update=True),
)
