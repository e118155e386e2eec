"""The best level that a noisy series has really held, luck aside."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autotune.watchdog.noise import median, noise

_WINDOWS = (3, 8, 32, 128)
_MOST = 128


class Peak(NamedTuple):
    step: int
    mean: float
    noise: float


class Level(NamedTuple):
    value: float
    window: int
    """How many values it rests on."""
    step: int
    """The last of them."""


class Peaks:
    """For each size of window, every mean that set a record, so that a rewind is exact."""

    def __init__(self) -> None:
        self._records: list[list[Peak]] = [[] for _ in _WINDOWS]

    def update(self, step: int, values: Sequence[float]) -> None:
        for window, records in zip(_WINDOWS, self._records, strict=True):
            # Three values only stand in for eight while a run is that young.
            if len(values) < window or (window == 3 and len(values) >= 8):
                continue
            recent = values[-window:]
            level = sum(recent) / window
            if records and level <= records[-1].mean:
                continue
            spread = noise(values[-max(window, 32) :])
            # A burst of outliers lifts the mean, but not the median.
            level = min(level, median(recent) + spread / window)
            if not records or level > records[-1].mean:
                records.append(Peak(step, level, spread))
                if len(records) > _MOST:
                    del records[1 : _MOST // 2 : 2]

    def level(self, count: int, spread: float) -> Level | None:
        """The best window mean among `count` values, less what luck adds to the best of so many."""
        best = None
        for window, records in zip(_WINDOWS, self._records, strict=True):
            if records:
                step, level, then = records[-1]
                tries = (min(count, 7) if window == 3 else count) / window
                luck = math.sqrt(2 * math.log(max(tries, 1.2)) / window)
                level -= luck * max(spread, then)
                if best is None or level > best.value:
                    best = Level(level, window, step)
        return best

    def rewind(self, step: int) -> None:
        self._records = [[peak for peak in old if peak.step <= step] for old in self._records]

    def state_dict(self) -> list[list[list[float]]]:
        return [[list(peak) for peak in records] for records in self._records]

    def load_state_dict(self, state: list[list[list[float]]]) -> None:
        self._records = [[Peak(int(step), *rest) for step, *rest in old] for old in state]
