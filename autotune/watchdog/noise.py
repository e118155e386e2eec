"""Small statistics on plain lists. They run at every step, where NumPy would be slower."""

import math
from collections.abc import Sequence

_MEDIAN_BEND = 0.6745 * math.sqrt(6)
"""The median size of the second difference of noise whose spread is 1."""


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    low, high = ordered[(len(values) - 1) // 2], ordered[len(values) // 2]
    return low + (high - low) / 2


def noise(values: Sequence[float], apart: int = 1) -> float:
    """The standard deviation of one value, from successive differences, which a trend hardly moves.

    It is widened where there are few values, as Student's t widens an interval.
    """
    gaps = len(values) - apart
    if gaps < 1:
        return math.inf
    return math.dist(values[apart:], values[:-apart]) / math.sqrt(2 * gaps) * (1 + 1.5 / gaps)


def bend_noise(values: Sequence[float]) -> float:
    """The same from the median bend, of which one sharp fall makes only two; 0 without a bend."""
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    return median(bends) / _MEDIAN_BEND if bends else 0.0


def sampling_error(scores: Sequence[float], level: float) -> float:
    """The standard error at `level` of a share of right answers; 0 if `scores` are no such shares.

    They show the size of their set: 0.1, 0.033 and 0.133 are 3, 1 and 4 of 30.
    """
    if min(scores) < 0 or max(scores) > 1:
        return 0.0
    rounded = all(abs(score - round(score, 3)) < 1e-7 for score in scores)
    slack = 5.1e-4 if rounded else 5.1e-5
    for size in range(30, 201 if rounded else 1400):
        if all(abs(score - round(score * size) / size) <= slack for score in scores):
            return math.sqrt(level * (1 - level) / size)
    return 0.0
