"""Chooses the points of a long run that a tracker gets, as MLflow pays for each one.

A choice never depends on later steps, so what has been sent stays right as the run goes on.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median

Point = tuple[int, float]
"""A record's place in its window, and its value."""

_WHOLE_RECORDS = 1000
_MOST_WINDOWS = 600
_FIRST_WINDOWS = 16
"""Windows widen gradually, so that a slow run shows its start at once."""
_SPIKE_DEVIATIONS = 8


def windows(start: int, stop: int, planned: int, *, ended: bool) -> Iterator[range]:
    """Divide the records from `start` on. A live run's last window waits until it is full."""
    while start < stop:
        length = max(planned, start - 1)
        width = 1
        if length > _WHOLE_RECORDS:
            width = min(math.ceil(length / _MOST_WINDOWS), max(start // _FIRST_WINDOWS, 1))
        if start + width > stop and not ended:
            return
        yield range(start, min(start + width, stop))
        start += width


def chosen(points: Sequence[Point]) -> set[Point]:
    """Of one metric in one window: the last, and one that is not finite or stands far out."""
    if broken := [point for point in points if not math.isfinite(point[1])]:
        return {broken[0], points[-1]}
    if len(points) < 3:
        return set(points)
    level = median(value for _, value in points)
    spread = median(abs(value - level) for _, value in points)
    farthest = max(points, key=lambda point: abs(point[1] - level))
    is_spike = abs(farthest[1] - level) > _SPIKE_DEVIATIONS * spread
    return {farthest, points[-1]} if is_spike else {points[-1]}
