"""Reward that falls from the best level that it has held."""

import math
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

from autotune.watchdog.history import KEPT, Track
from autotune.watchdog.noise import mean, noise, turning_point
from autotune.watchdog.peaks import Level
from autotune.watchdog.rules.base import Check, Remedy, Rule
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import PAST_CHECKS, RunView

_WINDOWS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_NOISE_VALUES = 64
# A healthy run can dip deeply for a few records, so a short fall must be deeper than a long one.
_DEPTH = {2: 1.75, 3: 1.3, 4: 1.3, 6: 1.15}
_EASED = 0.75
"""The share of the proof that a fall needs when an early sign has foretold it."""
_RECOVERED = 0.65


class Fall(NamedTuple):
    level: float
    now: float
    stake: float
    noise: float
    from_start: bool = False


def falling_reward(run: RunView) -> Verdict | None:
    """`collapse`, or short of that `reward_falling`."""
    config, standing, track = run.config.detectors, run.standing, run.history["reward"]
    if _rests_on_first_values(run):
        fall = _fall_at_start(track, config.collapse_share * _EASED, config.sigmas / 2)
        return _verdict(run, "collapse", fall) if fall else None
    if "collapse" in standing and (old := _lasting(run, "collapse", config.collapse_share)):
        return old
    # The newest values may be the fall itself, which is no noise.
    level = run.history.peaks.level(len(track), noise(track.values[-_NOISE_VALUES:-2]))
    ease = 1.0 if run.omens.isdisjoint(standing) else _EASED
    fall = level and _fall(track, level, config.collapse_share * ease, config.sigmas * ease)
    if fall := fall or _fall_at_start(track, config.collapse_share, config.sigmas):
        return _verdict(run, "collapse", fall)
    for rule in ("collapse", "reward_falling"):
        if rule in standing and (old := _lasting(run, rule, config.falling_share)):
            return old if rule == "reward_falling" else _eased(old)
    if level and (fall := _fall(track, level, config.falling_share, config.sigmas)):
        return _verdict(run, "reward_falling", fall)
    return None


def stake(level: float, start: float, spread: float, values: list[float]) -> float:
    """What there is to lose, of which a fall is a share.

    It is the level itself for scores between 0 and 1. Elsewhere zero may mean nothing, as with a
    reward model, so the gain so far and the noise set the scale.
    """
    gain, lowest = level - start, min(values)
    if lowest >= 0 and max(values) <= 1:
        return level
    if level > 0 and lowest >= -level / 4:
        return max(gain, min(level, max(3 * gain, 20 * spread)))
    return max(1.5 * gain, 5 * spread, min(abs(level), 12 * spread))


def _fall(track: Track, level: Level, share: float, sigmas: float) -> Fall | None:
    values = track.values
    if values[-1] >= level.value:
        return None
    totals = list(accumulate(reversed(values[-_WINDOWS[-1] :])))
    start = mean(values[: max(1, min(8, len(values) // 8))])
    # The least that `stake` can be, which spares most windows the rest of the work.
    least = share * max(level.value - start, 0)
    for window in _WINDOWS:
        if len(values) - window < 3:
            break
        now = totals[window - 1] / window
        lost = level.value - now
        if (
            lost <= least * _DEPTH.get(window, 1)
            or track.steps[-window] <= level.step - level.window // 2
        ):
            continue
        before = values[-window - _NOISE_VALUES : -window]
        spread = max(noise(before), noise(values[-window:]) if window >= 8 else 0)
        if lost <= sigmas * spread * math.sqrt(1 / window + 1 / max(level.window, len(before))):
            continue
        at_stake = stake(level.value, start, spread, before)
        if window >= 8 and max(values[-window:]) == min(before):
            at_stake = lost  # Pinned to its floor, a run has lost all that it had.
        deep = lost >= share * _DEPTH.get(window, 1) * at_stake > 0
        if deep and _unheard_of(
            values[-window:], values[-window - KEPT : -window], level.value, sigmas
        ):
            return Fall(level.value, now, at_stake, spread)
    return None


def _fall_at_start(track: Track, share: float, sigmas: float) -> Fall | None:
    """A run can be ruined by its first update, before it has held any level."""
    values = track.values
    if not 7 <= len(values) <= _NOISE_VALUES or max(values[3:]) >= values[0]:
        return None
    for count in (2, 1):
        level, rest = min(values[:count]), values[count + 1 :]
        lost, spread = level - mean(rest), noise(rest)
        if values[0] - level > lost / 2:
            continue  # The second value is already part of the fall.
        # A first value of zero, above negative ones, may be no more than a placeholder.
        at_stake = stake(level, level, spread, values) if count == 2 or level > 0 else math.inf
        clear = lost > 1.5 * sigmas * spread and max(rest) < level - lost / 2
        if clear and lost >= share * _DEPTH[2] * max(at_stake, abs(level)):
            return Fall(level, mean(rest), max(at_stake, lost), spread, from_start=True)
    return None


def _rests_on_first_values(run: RunView) -> bool:
    """One or two values may have been luck, so such an alarm is proved again at each record."""
    old = run.standing.get("collapse")
    young = len(run.history["reward"]) <= _NOISE_VALUES
    return old is not None and young and bool(old.evidence.get("from_start"))


def _unheard_of(recent: list[float], before: list[float], level: float, sigmas: float) -> bool:
    """With one prompt a step, zeros are everyday, and only a long run of them means anything."""
    good = before[next((i for i, value in enumerate(before) if value >= level), 0) :]
    now = mean(recent)
    line = now + (level - now) / 4
    low = sum(value <= line for value in recent)
    if low < max(2, len(recent) / 3):
        return False
    # The values that lead into the window may be part of the same fall.
    while good and good[-1] < level:
        good.pop()
    everyday = sum(value <= line for value in good)
    if not everyday:
        return True
    # Chernoff's bound on the chance of so many low values.
    usual, share = everyday / (len(good) + 1), low / len(recent)
    surprise = share * math.log(share / usual)
    if share < 1:
        surprise += (1 - share) * math.log((1 - share) / (1 - usual))
    return share > usual and len(recent) * surprise >= 0.6 * sigmas**2


def _verdict(run: RunView, rule: str, fall: Fall) -> Verdict:
    track = run.history["reward"]
    turn = _turn(track.values, fall)
    onset, shown = track.steps[turn], max(fall.level, mean(track.values[max(0, turn - 8) : turn]))
    seen = f"reward fell from {shown:.3g} to {fall.now:.3g}, starting at step {onset}"
    return run.verdict(
        rule,
        "alarm" if rule == "collapse" else "warning",
        seen,
        onset,
        before=fall.level,
        after=fall.now,
        noise=fall.noise,
        stake=fall.stake,
        **({"from_start": 1.0} if fall.from_start else {}),
    )


def _turn(values: list[float], fall: Fall) -> int:
    """The turning point, which lies after the last stretch that was still at the old level."""
    if fall.from_start:
        return 1 + (values[1] >= fall.level)
    size = min(_steady_window(fall.noise, fall.stake), 16)
    good = fall.level - 0.05 * fall.stake
    ends = range(len(values) - 1, size - 1, -1)
    end = next((end for end in ends if mean(values[end - size : end]) >= good), size)
    # Before that stretch the series is taken as level, so that an old rise or dip is no turn.
    first = max(0, end - 4 * size)
    lead = [fall.level] * max(8, len(values) - end)
    turn = turning_point(lead + values[first:], earliest=len(lead) + max(1, end - size - first))
    return min(first + turn - len(lead), len(values) - 1)


def _lasting(run: RunView, rule: str, share: float) -> Verdict | None:
    """The standing verdict, unless the reward has come most of the way back from `share`."""
    old, track = run.standing[rule], run.history["reward"]
    level, at_stake = old.evidence["before"], old.evidence["stake"]
    since = len(track) - bisect_left(track.steps, old.onset_step or 0)
    window = min(_steady_window(old.evidence["noise"], at_stake), max(since, 1))
    return old if level - mean(track.last(window)) >= _RECOVERED * share * at_stake else None


def _eased(old: Verdict) -> Verdict:
    seen = f"reward is partly back, but still below {old.evidence['before']:.3g}"
    return Verdict("reward_falling", old.step, "warning", seen, old.evidence, old.onset_step)


def _steady_window(spread: float, at_stake: float) -> int:
    """How many values it takes to know a mean to within 6% of the stake."""
    return max(2, math.ceil(min(spread / (0.06 * at_stake), 8) ** 2))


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
        Remedy(lambda k, config, _: {"kl_coef": k.kl_coef * config.table.collapse_factor}),
        rolls_back=True,
        ruins=True,
    ),
    Rule("reward_falling", _FALLING),
)
