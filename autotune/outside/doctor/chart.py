"""The records to draw, in bounded memory, with every spike."""

import math
from collections import defaultdict

from trainer.signals import Signals

_MOST_STRETCHES = 2000
Point = tuple[int, float]


class ChartRecords:
    """Keeps each signal's lowest and highest value, and a NaN, in each stretch of steps."""

    def __init__(self) -> None:
        self._stretches: dict[int, dict[str, list[Point]]] = {}
        self._width, self._last = 1, 0

    def add(self, signals: Signals) -> None:
        if signals.step < self._last:  # What a resumed job undid would fold the curve back.
            self._refile(until=signals.step)
        self._last = signals.step
        for name, value in signals.row().items():
            if name not in ("step", "policy_step"):
                self._keep(name, (signals.step, value))
        if len(self._stretches) > _MOST_STRETCHES:
            self._width *= 2
            self._refile(until=math.inf)

    def records(self) -> list[Signals]:
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for name, (step, value) in self._points():
            rows[step][name] = value
        return [Signals.of_row({"step": step, **rows[step]}) for step in sorted(rows)]

    def _points(self) -> list[tuple[str, Point]]:
        stretches = self._stretches.values()
        return [(name, p) for kept in stretches for name, points in kept.items() for p in points]

    def _refile(self, until: float) -> None:
        points, self._stretches = self._points(), {}
        for name, point in points:
            if point[0] < until:
                self._keep(name, point)

    def _keep(self, name: str, point: Point) -> None:
        points = self._stretches.setdefault(point[0] // self._width, {}).setdefault(name, [])
        points.append(point)
        if len(points) > 3:
            finite = sorted((p for p in points if math.isfinite(p[1])), key=lambda p: p[1])
            broken = [p for p in points if not math.isfinite(p[1])]
            points[:] = finite[:1] + finite[1:][-1:] + broken[:1]
