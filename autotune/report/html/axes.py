"""A searched parameter as an axis, on which every kind of range runs from 0 to 1."""

import math

from autotune.report import text
from autotune.store.ranges import Range, is_number
from autotune.store.run_records import Value

_BINS = 4
_PAST = 0.04


class Axis(Range):
    key: str

    @property
    def _names_each(self) -> bool:
        return bool(self.choices) or (not self.log and (self.levels or math.inf) <= 2 * _BINS)

    def ticks(self) -> list[tuple[float, str]]:
        low, high = self.low or 0.0, self.high or 0.0
        values: list[Value] = [low, self.at(0.5), high]
        if self._names_each:
            values = [*map(self.level, range(self.levels or 0))]
        elif self.log:
            decades = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
            inner = [10.0**d for d in decades if 0.2 < (self.place(10.0**d) or 0) < 0.8]
            values = [low, *inner[:: len(inner) // 3 + 1], high] if inner else values
        return [
            (self.place(value) or 0.0, text.one_line(text.setting(value), 24)) for value in values
        ]

    def shown_at(self, value: Value) -> float | None:
        """A number that lies outside the range is placed just past its end."""
        if (place := self.place(value)) is not None:
            return place
        if not is_number(value) or not self.is_ordered:
            return None
        numbers = list(filter(is_number, self.extremes))
        return -_PAST if value < min(numbers) else 1 + _PAST if value > max(numbers) else None

    def bins(self) -> list[str]:
        """Equal parts of the axis, named."""
        if self._names_each:
            return [label for _, label in self.ticks()]
        edges = [text.setting(self.at(n / _BINS)) for n in range(_BINS + 1)]
        return [f"{edges[n]} to {edges[n + 1]}" for n in range(_BINS)]
