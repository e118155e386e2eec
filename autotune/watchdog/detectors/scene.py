"""What a detector is given."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from autotune.watchdog.detectors.config import DetectorConfig
from autotune.watchdog.history import History
from autotune.watchdog.noise import mean, noise
from autotune.watchdog.verdict import Severity, Verdict


class Scene(NamedTuple):
    history: History
    config: DetectorConfig
    standing: Mapping[str, Verdict]
    """The troubles that have been seen and have not passed."""

    def verdict(
        self, rule: str, severity: Severity, seen: str, onset: int | None, /, **evidence: float
    ) -> Verdict:
        """A trouble that goes on keeps the onset that it was first given."""
        if rule in self.standing:
            onset = self.standing[rule].onset_step
        return Verdict(rule, self.history.latest.step, severity, seen, evidence, onset)

    def reward_rose(self, since: int) -> bool:
        """Whether the newest rewards are clearly above those that came up to step `since`."""
        track = self.history["reward"]
        end = max(2, bisect_right(track.steps, since))
        before, after = track.values[max(0, end - 16) : end], track.values[end:][-8:]
        if len(before) < 2 or not after:
            return False
        error = noise(before + track.values[end:]) * math.sqrt(1 / len(before) + 1 / len(after))
        return mean(after) - mean(before) > error
