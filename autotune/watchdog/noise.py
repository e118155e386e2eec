"""Small statistics on plain lists. They run at every step, where NumPy would be slower."""

import math
from collections.abc import Sequence
from itertools import accumulate


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def quantile(values: Sequence[float], share: float) -> float:
    ordered, place = sorted(values), share * (len(values) - 1)
    low = int(place)
    return ordered[low] + (place - low) * (ordered[math.ceil(place)] - ordered[low])


def median(values: Sequence[float]) -> float:
    return quantile(values, 0.5)


def noise(values: Sequence[float]) -> float:
    """The standard deviation of one value, from successive differences, which a trend hardly moves.

    It is widened where there are few values, as Student's t widens an interval.
    """
    gaps = len(values) - 1
    if gaps < 1:
        return math.inf
    return math.dist(values[1:], values[:-1]) / math.sqrt(2 * gaps) * (1 + 1.5 / gaps)


def turning_point(values: Sequence[float], earliest: int = 1) -> int:
    """Where a level series begins to move: the least-squares start of a step or of a ramp."""
    count, centre = len(values), mean(values)
    sums = list(accumulate(value - centre for value in reversed(values)))
    ramp_sums = list(accumulate(sums))
    best, best_length = -1.0, 1
    for length in range(1, count - max(earliest, 1) + 1):
        total = length * (length + 1) / 2
        spreads = (length - length**2 / count, total * (2 * length + 1) / 3 - total**2 / count)
        for moment, spread in zip((sums[length - 1], ramp_sums[length - 1]), spreads, strict=True):
            if (explained := abs(moment) / math.sqrt(spread)) > best:
                best, best_length = explained, length
    return count - best_length
