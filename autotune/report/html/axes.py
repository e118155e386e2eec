"""A searched parameter as an axis, on which every kind of range runs from 0 to 1."""

import math
from dataclasses import dataclass

from autotune.report import text
from autotune.store.run_records import Value
from autotune.store.study_records import Range

_BINS = 4


@dataclass(frozen=True)
class Axis:
    key: str
    searched: Range

    @property
    def choices(self) -> list[Value] | None:
        choices = self.searched.choices
        numbers = [c for c in choices or [] if isinstance(c, int | float)]
        return [*sorted(numbers)] if choices and len(numbers) == len(choices) else choices

    def place(self, value: Value) -> float | None:
        """`None` for a value outside the range, as a baseline's may be."""
        low, high = self.searched.low, self.searched.high
        if (choices := self.choices) is not None:
            return (choices.index(value) + 0.5) / len(choices) if value in choices else None
        if low is None or high is None or not isinstance(value, int | float):
            return None
        if not low <= value <= high:
            return None
        if low == high:
            return 0.5
        if self.searched.log:
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)

    def ticks(self) -> list[tuple[float, str]]:
        low, high = self.searched.low or 0.0, self.searched.high or 0.0
        values: list[Value] = self.choices or [low, self._at(0.5), high]
        if self.searched.log and self.choices is None:
            decades = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
            inner = [10.0**d for d in decades if 0.2 < (self.place(10.0**d) or 0) < 0.8]
            values = [low, *inner[:: len(inner) // 3 + 1], high] if inner else values
        return [
            (self.place(value) or 0.0, text.one_line(text.setting(value), 24)) for value in values
        ]

    def bins(self) -> list[str]:
        """Equal parts of the axis, named."""
        if self.choices is not None:
            return [label for _, label in self.ticks()]
        edges = [text.setting(float(f"{self._at(n / _BINS):.2g}")) for n in range(_BINS + 1)]
        return [f"{edges[n]} to {edges[n + 1]}" for n in range(_BINS)]

    def _at(self, place: float) -> float:
        low, high = self.searched.low or 0.0, self.searched.high or 0.0
        if self.searched.log:
            return low * math.pow(high / low, place)
        return low + (high - low) * place
