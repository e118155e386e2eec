"""Reward that falls from the best level that it has held."""

import math

from autotune.watchdog.change import FEW, Change, Need
from autotune.watchdog.history import Track
from autotune.watchdog.noise import mean, noise
from autotune.watchdog.rules.base import Check, Rule
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import PAST_CHECKS, RunView

MATERIAL = 0.25
"""The share of a score that is worth a warning when lost, and worth a price when gained."""
_COLLAPSED = 0.4
"""The share whose loss is an alarm. Sound runs were not seen to lose as much for long."""
_GAINS, _NOISES = 2, 12
"""Where zero may mean nothing, there is this many times the gain, or the noise, to lose."""
FORETOLD = 0.75
"""The share of the proof that a collapse needs while a warning about another signal stands."""


def falling_reward(run: RunView) -> Verdict | None:
    track = run.history["reward"]
    ease = FORETOLD if run.standing.keys() - {"collapse", "reward_falling", "stalled"} else 1
    if fall := run.change("collapse", track, share_of(track, ease * _COLLAPSED), ease):
        return run.changed("collapse", "alarm", "reward", fall)
    fall = run.change("reward_falling", track, share_of(track, MATERIAL), fewest=FEW)
    return fall and run.changed("reward_falling", "warning", "reward", fall)


def share_of(track: Track, share: float) -> Need:
    """A share of what there is to lose, which for a score between 0 and 1 is its level."""
    values = track.values
    start, lowest = mean(values[: 1 + len(values) // FEW**2] or [0]), min(values, default=0)
    if lowest >= 0 and max(values, default=0) <= 1:
        return lambda level, _: share * level
    floor = 0 if start >= 0 else -math.inf
    # A reward that comes back to the same lowest value again and again can go no lower.
    floor = lowest if values.count(lowest) >= FEW else floor

    def need(level: float, spread: float) -> float:
        return share * min(level - floor, max(_GAINS * (level - start), _NOISES * spread))

    return need


def gained(track: Track, change: Change, share: float = 0) -> bool:
    """Whether a score is higher than before `change`, beyond its noise and by `share` of it."""
    old = (
        track.between(change.since, change.until)
        or track.between(0, change.until)[-1:]
        or track.values[:1]
    )
    new = track.between(change.onset)
    if not (old and (new := new[len(new) // 2 :])):
        return False
    spread = noise(track.values)
    least = max(
        spread * math.sqrt(1 / len(old) + 1 / len(new)), share_of(track, share)(mean(new), spread)
    )
    return mean(new) - mean(old) > least


def _too_certain(run: RunView) -> Verdict | None:
    entropy, table = run.checked("entropy"), run.config.table
    kl = run.history["kl"].mean(table.check_steps)
    if entropy is None or kl is None or entropy >= table.collapse_entropy or kl <= table.kl_high:
        return None
    seen = f"KL was {kl:.3g} with entropy {entropy:.2g}"
    return run.breach("collapse", seen, run.check_onset("entropy"), kl=kl, entropy=entropy)


def _stays_down(run: RunView) -> Verdict | None:
    size, track = run.config.table.check_steps, run.history["reward"]
    if run.checked("reward") is None or len(track) < 3 * size:
        return None
    skips = range(0, min(len(track) - size + 1, PAST_CHECKS * size), size)
    means = [track.mean(size, skip) or 0.0 for skip in skips]
    now, peak = max(means[:2]), max(means[2:])
    if peak - now <= run.config.table.collapse_fall * abs(peak):
        return None
    seen = f"reward fell from {peak:.3g} and stayed at or under {now:.3g} for two checks"
    return run.breach("collapse", seen, track.steps[-2 * size], peak=peak, reward=now)


_FALLING = Check(falling_reward, ("reward",))
FALLS = (
    Rule(
        "collapse",
        _FALLING,
        Check(lambda run: _too_certain(run) or _stays_down(run), ("entropy", "reward")),
        lambda k, config, _: {"kl_coef": k.kl_coef * config.table.collapse_factor},
        rolls_back=True,
        ruins=True,
    ),
    Rule("reward_falling", _FALLING),
)
