"""What a swept key may be, as a line from 0 to 1 that samplers, mutations and charts share."""

import math
from typing import TypeGuard

from autotune.store.run_records import Record, Value


class Range(Record):
    """Between two ends, or among choices."""

    low: int | float | None = None
    high: int | float | None = None
    log: bool = False
    integer: bool = False
    step: int | float | None = None
    choices: list[Value] | None = None

    @property
    def extremes(self) -> list[Value]:
        return self.choices or [self.low, self.high]

    @property
    def is_ordered(self) -> bool:
        """Whether neighbours are alike. Batch sizes are; the names of estimators are not."""
        return all(map(is_number, self.extremes))

    @property
    def levels(self) -> int | None:
        """How many values it can take; `None` for a continuous range."""
        if self.choices:
            return len(self.choices)
        (low, high), step = self._ends, self.step or self.integer
        return math.floor((high - low) / step + 1e-9) + 1 if step else None

    def level(self, index: int) -> Value:
        if self.choices:
            return self._in_order[index]
        low, high = self._ends
        value = low + index * (self.step or 1)
        return int(value) if self.integer else min(float(f"{value:.12g}"), high)

    def at(self, place: float) -> Value:
        """Each level has an equal part of the line, except on a log scale."""
        (low, high), place = self._ends, min(max(place, 0.0), 1.0)
        if (count := self.levels) and not self.log:
            return self.level(min(int(place * count), count - 1))
        value = low * (high / low) ** place if self.log else low + (high - low) * place
        # Nobody can tell a rate from its neighbour in the fifth digit, and people copy these.
        digits = 4 + max(0, round(math.log10(max(abs(low), abs(high)) / (high - low))))
        value = round(value) if self.integer else float(f"{value:.{digits}g}")
        return min(max(value, low), high)

    def place(self, value: Value) -> float | None:
        """Where `value` lies; `None` outside the range, as a baseline's may be."""
        (low, high), count = self._ends, self.levels or 1
        if self.choices:
            return (self._in_order.index(value) + 0.5) / count if value in self.choices else None
        if not is_number(value) or not low <= value <= high:
            return None
        if self.log:
            return math.log(value / low) / math.log(high / low)
        if self.levels:
            return min(((value - low) / (self.step or 1) + 0.5) / count, 1.0)
        return (value - low) / (high - low)

    @property
    def _ends(self) -> tuple[float, float]:
        return self.low or 0.0, self.high or 0.0

    @property
    def _in_order(self) -> list[Value]:
        return [*sorted(filter(is_number, self.extremes))] if self.is_ordered else self.extremes


def is_number(value: Value) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
