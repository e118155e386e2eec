"""The one test of a lasting change: a series' newest level against the best that it has held."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from autotune.watchdog.history import Track
from autotune.watchdog.noise import mean, noise

RECENT = 64
"""Records over which a signal's noise and its usual level are taken to stay the same."""
_HELD_SHARE = 1 / 6
"""A level counts once it was held for this share of the records. A brief peak is no level."""
_BRIEF = 3
"""Sound runs dip for a few records, so a change of n must be 1 + this / n² times as deep."""
_SUCCESS = 0.02
"""The most that one success is taken to add to a record, where the values do not show less."""
_COUNTED = 0.85
"""The share of the sigmas asked of a count of records, which knows less than their means do."""
LEFT = 0.6
"""A change has passed once less than this share of what made it one is left."""
FEW = 6
"""Fewer values than this say little about their own noise."""
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)

Need = Callable[[float, float], float]
"""Given a level and the noise, the least change that matters."""


class Change(NamedTuple):
    before: float
    after: float
    noise: float
    need: float
    """The least change that matters, negative for a fall."""
    since: int
    until: int
    """The first and the last step of the stretch that held the old level."""
    onset: int
    """The first step of the change."""

    @property
    def span(self) -> str:
        levels = (f"{x:.0f}" if 1000 <= x < 1e6 else f"{x:.3g}" for x in (self.before, self.after))
        return f"from {' to '.join(levels)}"

    def words(self, what: str) -> str:
        return f"{what} {'rose' if self.need > 0 else 'fell'} {self.span}"


def lasting_change(
    track: Track,
    need: Need,
    sigmas: float,
    *,
    rising: bool = False,
    fewest: int = 2,
    error: float = 0.0,
    whole: bool = False,
) -> Change | None:
    """The deepest fall, or rise, that holds up to the newest value and for `fewest` records.

    `error` is the standard error of one value, where that is known. Else the series shows it.
    `whole` is for a finished run: neither its first climb nor a dip that passed is this change.
    """
    sign, count = -1 if rising else 1, len(track)
    if count <= fewest:
        return None
    values = [-value for value in track.values] if rising else track.values
    top = max(values)
    if top - mean(values[-fewest:]) < LEFT * need(sign * top, 0):
        return None  # Most records end here.
    for start, end, cut in _falls(values, error or noise(values), sigmas, fewest, error > 0):
        old, new = values[start:end], values[cut:]
        before, after = mean(old), mean(new)
        if before - after < need(sign * before, 0):
            continue  # Noise could only ask for more, and is slow to measure.
        spread = error or _spread(values[:cut], new)
        least = need(sign * before, spread)
        if not before - after >= least * (1 + (0 if error else _BRIEF / len(new) ** 2)) > 0:
            continue
        steps = track.steps[start], track.steps[end - 1], track.steps[cut]
        change = Change(sign * before, sign * after, spread, -sign * least, *steps)
        if before - after <= sigmas * spread * math.sqrt(1 / len(old) + 1 / len(new)):
            continue
        if error:
            borne_out = max(new[-fewest:]) < before - sigmas / 2 * error
        else:
            borne_out = _counted(values, start, end, cut, sigmas, start * whole)
        if borne_out and still(track, change, sigmas, fewest):
            start += _after_dips(values[start:], before, after, sigmas * spread) if whole else 0
            return change._replace(onset=track.steps[start + _turn(values[start:])])
    return None


def still(track: Track, change: Change, sigmas: float, fewest: int = 2) -> Change | None:
    """`change` with the newest level; or None if the newest records have clearly come back."""
    values = track.between(change.onset) or track.last(1)
    for size in _LENGTHS[fewest - 1 : bisect_right(_LENGTHS, len(values))]:
        left = (mean(values[-size:]) - change.before) / change.need
        if left + sigmas / 2 * change.noise / math.sqrt(size) / abs(change.need) < LEFT:
            return None
    now = mean(values[-1 - len(values) // 2 :])
    back = len(values) >= 2 * FEW and (now - change.before) / change.need < LEFT
    return None if back else change._replace(after=now)


def _falls(
    values: list[float], spread: float, sigmas: float, fewest: int, exact: bool
) -> list[tuple[int, int, int]]:
    """Where an old level starts and ends and a lower one starts, for each length of the lower."""
    count, sums = len(values), [0.0, *accumulate(values)]
    sizes = [size for size in _LENGTHS if size < count]
    shortest = max(_HELD_SHARE * count, 1 if exact else 2)
    # Each mean is taken less what luck may have added to the best of many.
    luck = sigmas / 2 * spread
    levels = [
        ((sums[start + size] - sums[start]) / size - luck / math.sqrt(size), start, start + size)
        for size in sizes
        # The level at which a run began counts however soon it was lost.
        for start in (range(0, count - size, 1 + size // 4) if size >= shortest else (0,))
    ]
    levels.sort(reverse=True)
    falls = []
    for cut in {*(count - size for size in sizes), *range(1, FEW)}:
        if (size := count - cut) < fewest:
            continue
        low = (sums[count] - sums[cut]) / size + luck / math.sqrt(size) / 2
        if low < levels[0][0]:
            high, start, end = next(level for level in levels if level[2] <= cut)
            falls.append((high - low, start, end, cut))
    return [fall[1:] for fall in sorted(falls, reverse=True) if fall[0] > 0]


def _spread(old: list[float], new: list[float]) -> float:
    """The noise on the noisier side, widened while there are few records to show it."""
    old = old[-RECENT:]
    if len(old) < FEW:  # Both sides are pooled, by joining them without the jump between them.
        spread = noise(old + [value + old[-1] - new[0] for value in new[1:]])
    else:
        # Noise that drifts shows less between neighbours than between records further apart.
        drift = noise(old, FEW // 2) if len(old) >= 2 * FEW else 0
        spread = max(noise(old), drift, noise(new) if len(new) >= FEW else 0)
    return spread * (1 + (FEW / (len(old) + len(new))) ** 2)


def _counted(values: list[float], start: int, end: int, cut: int, sigmas: float, skip: int) -> bool:
    """Whether a fall of the mean holds up when its successes, and its records, are counted."""
    old, new = values[start:end], values[cut:]
    before, after = mean(old), mean(new)
    # Losing k rare successes is the square root of k sigmas, at the most.
    distinct = sorted({*old, *new}) if len(old) > 1 else []
    success = min([_SUCCESS, *(high - low for low, high in pairwise(distinct))])
    if before - after < sigmas**2 * success * (1 / len(old) + 1 / len(new)):
        return False
    # Outliers and runs of zeros move a mean too, so low records must be commoner than they were.
    reached = [at for at in range(skip, cut) if values[at] >= before or start <= at < end]
    usual, line = values[reached[0] : reached[-1] + 1], (before + after) / 2
    low_usual, low_new = sum(v < line for v in usual), sum(v < line for v in new)
    if low_usual == 0 and low_new == len(new):
        return True
    apart = _surprise(low_usual, len(usual)) + _surprise(low_new, len(new))
    together = _surprise(low_usual + low_new, len(usual) + len(new))
    commoner = low_new / len(new) > low_usual / len(usual)
    return commoner and 2 * (together - apart) >= (_COUNTED * sigmas) ** 2


def _surprise(some: int, count: int) -> float:
    """The negative log-likelihood of `some` in `count`, at their own rate."""
    return -sum(part * math.log(part / count) for part in (some, count - some) if part)


def _after_dips(values: list[float], before: float, after: float, margin: float) -> int:
    """Where the last dip that came back ended, since the onset of this fall lies after it."""
    size = 2 + int((2 * margin / (before - after)) ** 2)
    sums = [0.0, *accumulate(values)]
    windows = zip(sums, sums[size:], strict=False)
    left = [((end - start) / size - after) / (before - after) for start, end in windows]
    high = max((at for at, share in enumerate(left) if share > 2 / 3), default=0)
    return max((at + 1 for at in range(high) if left[at] < 1 / 3), default=0)


def _turn(values: list[float]) -> int:
    """Where a level begins to fall: the start of the step or ramp that fits best."""
    count, centre = len(values), mean(values)
    # Summed twice from the end, a ramp's product with the values is one subtraction.
    ramps = [0.0, *accumulate(accumulate(centre - value for value in reversed(values)))][::-1]

    def fit(start: int, size: int) -> float:
        flat = count - start - size
        total, squares = flat + (size + 1) / 2, flat + (size + 1) * (2 * size + 1) / (6 * size)
        return (ramps[start] - ramps[start + size]) / size / math.sqrt(squares - total**2 / count)

    shapes = ((at, min(size, count - at)) for size in _LENGTHS for at in range(1, count))
    return max(shapes, key=lambda shape: fit(*shape))[0]
