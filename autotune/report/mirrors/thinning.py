"""Chooses the points of a long run that a tracker gets, as MLflow pays for each one.

A choice never depends on later steps, so what has been sent stays right as the run goes on.
"""

import math
from collections.abc import Iterable, Iterator
from statistics import median

Point = tuple[str, int, float]
"""A metric's name, a step and the value there."""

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


def chosen(records: Iterable[tuple[int, dict[str, float]]]) -> Iterator[Point]:
    """Of each metric in a window: its last value, and one that is not finite or stands far out."""
    series: dict[str, dict[int, float]] = {}
    for step, values in records:
        for name, value in values.items():
            series.setdefault(name, {})[step] = value
    for name, curve in series.items():
        yield from ((name, step, curve[step]) for step in sorted({*_odd(curve), max(curve)}))


def _odd(curve: dict[int, float]) -> list[int]:
    if broken := [step for step, value in curve.items() if not math.isfinite(value)]:
        return broken[:1]
    if len(curve) < 3:
        return list(curve)
    level = median(curve.values())
    gaps = {step: abs(value - level) for step, value in curve.items()}
    farthest = max(gaps, key=gaps.__getitem__)
    return [farthest] if gaps[farthest] > _SPIKE_DEVIATIONS * median(gaps.values()) else []
