"""What rules read: each signal's past, in bounded memory."""

import math
from dataclasses import fields
from typing import Any

from trainer.signals import Signals

KEPT = 256
"""A track always holds at least this many of its newest values."""

_MEASURES = tuple(f.name for f in fields(Signals) if f.name not in ("step", "policy_step"))


class Track:
    """One signal's finite values, oldest first."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.values: list[float] = []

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

    def append(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)
        if len(self.values) > 2 * KEPT:
            del self.steps[1:KEPT], self.values[1:KEPT]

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
        self._tracks = {name: Track() for name in _MEASURES}

    def __getitem__(self, name: str) -> Track:
        """The track of the `Signals` field `name`."""
        return self._tracks[name]

    def append(self, signals: Signals) -> None:
        self.latest = signals
        self.since_rewind += 1
        for name, track in self._tracks.items():
            value = getattr(signals, name)
            if value is not None and math.isfinite(value):
                track.append(signals.step, value)

    def rewind(self, step: int) -> None:
        self.since_rewind = 0
        for track in self._tracks.values():
            track.rewind(step)

    def state_dict(self) -> dict[str, Any]:
        tracks = {name: [t.steps[:], t.values[:]] for name, t in self._tracks.items() if t}
        return {"since_rewind": self.since_rewind, "tracks": tracks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.since_rewind = state["since_rewind"]
        for name, track in self._tracks.items():
            track.steps, track.values = map(list, state["tracks"].get(name, ((), ())))
