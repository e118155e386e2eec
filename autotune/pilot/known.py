"""Tells a reward that has changed from one that is merely noisy, by responses scored before.

The known responses are some that scored low, then as many that scored high. Noise moves a few of
them. A change moves nearly all of one half.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median, median_low

from autotune.watchdog.config import GateConfig

EACH_HALF = 6
_NEARLY_ALL = 5 / 6
_BASELINE_DRAWS = 5
_LEAST_SHIFT, _LOOSEST_FIT = 0.1, 0.15
"""Shares of the range of the rewards."""
_MOST_RESCALING = 4.0


@dataclass(frozen=True)
class Rescaling:
    slope: float
    offset: float

    def __call__(self, reward: float) -> float:
        return self.slope * reward + self.offset


class KnownScores:
    """What the known responses score `now`, beside what they scored at each `earlier` time."""

    def __init__(
        self,
        earlier: Sequence[Sequence[float | None]],
        now: Sequence[float],
        span: float,
        config: GateConfig,
    ) -> None:
        pasts = [[v for v in past if v is not None] for past in zip(*earlier, strict=True)]
        pairs = [
            (median_low(past[-_BASELINE_DRAWS:]), new) if past and math.isfinite(new) else None
            for past, new in zip(pasts, now, strict=True)
        ]
        size = (len(pairs) + 1) // 2
        halves = (list(filter(None, pairs[:size])), list(filter(None, pairs[size:])))
        # The few of a half that happened to be scored could all be noise.
        self._halves = [half for half in halves if half and 3 * len(half) >= 2 * size]
        # A judge that samples never gives quite the same marks twice.
        wobble = [abs(a - b) for past in pasts for a, b in pairwise(past)]
        self._noise = config.sigmas * fmean(wobble or [0]) / math.sqrt(size)
        self._span = span
        self.limit = max(self._noise, config.min_jump * span)

    @property
    def in_words(self) -> str:
        before, now = (
            " and ".join(f"{median(pair[when] for pair in half):.3g}" for half in self._halves)
            for when in (0, 1)
        )
        return f"responses that scored {before} now score {now}"

    @property
    def differs(self) -> bool:
        return self.moved() > min(self.limit, max(self._noise, _LEAST_SHIFT * self._span))

    def moved(self, *, suspected: bool = False) -> float:
        """How far nearly all of one half have moved; or, to keep up a suspicion, most of it."""
        share = 0.5 if suspected else _NEARLY_ALL
        moves = (sorted(abs(new - old) for old, new in half) for half in self._halves)
        return max((half[-math.ceil(share * len(half) - 1e-9)] for half in moves), default=0.0)

    def rescaling(self) -> Rescaling | None:
        """A change that ranks responses as before, at much the same scale, and so does no harm."""
        if len(self._halves) < 2 or not self.differs:
            return None
        low, high = (
            [median(column) for column in zip(*half, strict=True)] for half in self._halves
        )
        apart = high[0] - low[0] > _LEAST_SHIFT * self._span
        slope = (high[1] - low[1]) / (high[0] - low[0]) if apart else 1.0
        if not 1 / _MOST_RESCALING <= slope <= _MOST_RESCALING:
            return None
        offsets = [new - slope * old for half in self._halves for old, new in half]
        offset, room = median(offsets), slope * max(self._noise, _LOOSEST_FIT * self._span)
        fitting = sum(abs(one - offset) <= room for one in offsets)
        return Rescaling(slope, offset) if fitting >= _NEARLY_ALL * len(offsets) - 1e-9 else None
