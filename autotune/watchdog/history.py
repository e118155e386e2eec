"""What rules read: each signal's past, in bounded memory."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import compress
from operator import attrgetter, is_not
from typing import Any

from trainer.signals import MEASURES, Signals

KEPT = 256
"""A track holds at least this many of its newest values in full, and a sample of the older."""
_FIRST = 16

_ABSENT = (None,) * len(MEASURES)
_measures = attrgetter(*MEASURES)


class Track:
    """One signal's finite values, oldest first."""

    __slots__ = ("steps", "values")

    def __init__(self, steps: Iterable[int] = (), values: Iterable[float] = ()) -> None:
        self.steps, self.values = list(steps), list(values)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def first(self) -> float:
        """The value with which the run started."""
        return self.values[0]

    def last(self, n: int) -> list[float]:
        """The newest `n` values, or as many as there are."""
        return self.values[-n:]

    def mean(self, n: int, skip: int = 0) -> float | None:
        """The mean of `n` values that end `skip` before the newest; None until there are enough."""
        end = len(self.values) - skip
        return sum(self.values[end - n : end]) / n if end >= n else None

    def between(self, first: float, last: float = math.inf) -> list[float]:
        """The values from step `first` to step `last`."""
        return self.values[bisect_left(self.steps, first) : bisect_right(self.steps, last)]

    def append(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)
        if len(self.values) > 2 * KEPT:
            # The first few stay, since they say where the run started.
            first, last = self.steps[_FIRST], self.steps[KEPT]
            marks = range(first, last, 1 + 2 * (last - first) // KEPT)
            kept = sorted({bisect_left(self.steps, mark, _FIRST, KEPT - 1) for mark in marks})
            self.steps[_FIRST:KEPT] = [self.steps[at] for at in kept]
            self.values[_FIRST:KEPT] = [self.values[at] for at in kept]

    def rewind(self, step: int) -> None:
        while self.steps and self.steps[-1] > step:
            self.steps.pop()
            self.values.pop()


class History:
    """The records behind the current weights. A rollback forgets those that it undid."""

    def __init__(self) -> None:
        self.latest = Signals(step=0)
        """The newest record, NaNs included."""
        self.since_rewind = 0
        """Records since the start or the last rollback."""
        self.not_finite: dict[str, list[int]] = {}
        """For each signal whose newest value is not finite: since which step, and how many."""
        self.sets: dict[str, Track] = {}
        """The score on each validation set, by the set's name."""
        self._tracks = {name: Track() for name in MEASURES}

    def __getitem__(self, name: str) -> Track:
        """The track of the `Signals` field `name`."""
        return self._tracks[name]

    def append(self, signals: Signals) -> None:
        self.latest = signals
        self.since_rewind += 1
        values = _measures(signals)
        # This runs on every record of a long log, where most signals are absent.
        for name, value in compress(zip(MEASURES, values), map(is_not, values, _ABSENT)):  # noqa: B905
            if math.isfinite(value):
                self._tracks[name].append(signals.step, value)
                if self.not_finite:
                    self.not_finite.pop(name, None)
            else:
                self.not_finite.setdefault(name, [signals.step, 0])[1] += 1
        for name, value in signals.named.items():
            if name.startswith("score/") and math.isfinite(value):
                self.sets.setdefault(name.removeprefix("score/"), Track()).append(
                    signals.step, value
                )

    def rewind(self, step: int) -> None:
        self.since_rewind = 0
        self.not_finite.clear()
        for track in (*self._tracks.values(), *self.sets.values()):
            track.rewind(step)

    def forget_rewards(self) -> None:
        for name in ("reward", "score", "score_error", "reward_variance"):
            self._tracks[name] = Track()

    def state_dict(self) -> dict[str, Any]:
        return {
            "since_rewind": self.since_rewind,
            "not_finite": {name: streak[:] for name, streak in self.not_finite.items()},
            "sets": {name: [t.steps[:], t.values[:]] for name, t in self.sets.items()},
            "tracks": {name: [t.steps[:], t.values[:]] for name, t in self._tracks.items() if t},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.since_rewind = state["since_rewind"]
        self.not_finite = {name: streak[:] for name, streak in state["not_finite"].items()}
        self.sets = {name: Track(*saved) for name, saved in state.get("sets", {}).items()}
        self._tracks = {name: Track(*state["tracks"].get(name, ())) for name in MEASURES}
