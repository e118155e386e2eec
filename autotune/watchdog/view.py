"""What a rule is given, and the ways in which it answers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.watchdog.change import FEW, LEFT, RECENT, Change, Need, lasting_change, still
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.history import History, Track
from autotune.watchdog.verdict import Severity, Verdict, apart

PAST_CHECKS = 16
"""How far back the table's rows look for a peak or a low."""


class RunView(NamedTuple):
    history: History
    config: WatchdogConfig
    standing: Mapping[str, Verdict]
    """The troubles that have been seen and have not passed."""
    changes: dict[str, Change]
    """The lasting changes that have been found and have not passed."""
    patient: bool = False
    """Whether a brief burst neither begins nor ends a change of behaviour. The doctor sets it."""

    def change(
        self, key: str, track: Track, need: Need, ease: float = 1, stays: bool = False, **how: Any
    ) -> Change | None:
        """A change is remembered under `key`, since the level that it left fades from history."""
        old, sigmas = self.changes.pop(key, None), ease * self.config.detectors.sigmas
        stays, eased = stays and self.patient, lambda *at: LEFT * need(*at)
        young = old and len(track) < RECENT and len(track.between(0, old.until)) < FEW
        # A few first values may be luck, so a change from them must be proved again.
        if young and not (stays and lasting_change(track, eased, LEFT * sigmas, **how)):
            old, sigmas = None, sigmas * LEFT
        found = old and still(track, old, sigmas, FEW if stays else how.get("fewest", 2))
        if found := found or lasting_change(track, need, sigmas, **how):
            self.changes[key] = found
        return found

    def verdict(
        self, rule: str, severity: Severity, seen: str, onset: int | None, /, **evidence: float
    ) -> Verdict:
        """A trouble that goes on keeps the step and the onset that it was first given."""
        if (old := self.standing.get(rule)) and old.severity == severity:
            return Verdict(rule, old.step, severity, seen, evidence, old.onset_step)
        return Verdict(rule, self.history.latest.step, severity, seen, evidence, onset)

    def changed(self, rule: str, severity: Severity, what: str, change: Change) -> Verdict:
        evidence = {"before": change.before, "after": change.after}
        return self.verdict(rule, severity, change.words(what), change.onset, **evidence)

    def breach(
        self, rule: str, seen: str, onset: int | None = None, /, **evidence: float
    ) -> Verdict:
        return Verdict(rule, self.history.latest.step, "note", seen, evidence, onset)

    def above(self, rule: str, name: str, words: str, onset: int | None = None) -> Verdict | None:
        """A breach, if the signal's check exceeds the table's threshold of the rule's name."""
        value, limit = self.checked(name), getattr(self.config.table, rule)
        if value is None or value <= limit:
            return None
        seen = "{} was {}, above {}".format(words, *apart(value, limit))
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
