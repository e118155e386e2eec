"""What a rule is given, and the ways in which it answers."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.history import History
from autotune.watchdog.noise import mean, noise
from autotune.watchdog.verdict import Severity, Verdict

PAST_CHECKS = 16
"""How far back the table's rows look for a peak or a low."""


class RunView(NamedTuple):
    history: History
    config: WatchdogConfig
    standing: Mapping[str, Verdict]
    """The troubles that have been seen and have not passed."""
    omens: frozenset[str]
    """The rules that foretell a collapse."""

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

    def breach(
        self, rule: str, seen: str, onset: int | None = None, /, **evidence: float
    ) -> Verdict:
        return Verdict(rule, self.history.latest.step, "note", seen, evidence, onset)

    def above(self, rule: str, name: str, words: str, onset: int | None = None) -> Verdict | None:
        """A breach, if the signal's check exceeds the table's threshold of the rule's name."""
        value, limit = self.checked(name), getattr(self.config.table, rule)
        if value is None or value <= limit:
            return None
        seen = f"{words} was {value:.3g}, above {limit:g}"
        return self.breach(rule, seen, onset, **{name: value})

    def checked(self, name: str) -> float | None:
        """A signal's mean over the check that the newest record completes, if it completes one."""
        track, size = self.history[name], self.config.table.check_steps
        if not track or len(track) % size or track.steps[-1] != self.history.latest.step:
            return None
        return track.mean(size)

    def check_onset(self, name: str) -> int | None:
        return min(self.history[name].steps[-self.config.table.check_steps :], default=None)

    @property
    def warmed_up(self) -> bool:
        return self.history.latest.step > self.config.table.warmup_steps
