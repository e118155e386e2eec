"""Watches a log while its job runs."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.doctor.doctor import conclude, examine
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.sources import LogSource
from autotune.watchdog.verdict import Verdict
from trainer.signals import Signals

_POLL_S = 0.25
_SETTLE_S = 2.0
"""How long a job that has said it is over may still add its last words."""
_SILENT_GAPS, _LEAST_SILENCE_S, _UNKNOWN_SILENCE_S = 5, 60.0, 900.0


@dataclass
class Follower:
    """Reports each finding as it appears, until the job ends or `stopped` says so."""

    path: Path
    on_finding: Callable[[Verdict], None]
    columns: Mapping[str, str] | None = None
    run: str | None = None
    silence_s: float | None = None
    """How long the job may go without a step. By default, five times its longest pause so far."""
    stopped: Callable[[], bool] = lambda: False
    clock: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep
    _silences: list[Verdict] = field(default_factory=list, init=False)
    _told: set[tuple[str, int]] = field(default_factory=set, init=False)

    def follow(self) -> Diagnosis:
        self._progress: object = None
        self._moved_at = self._grew_at = self.clock()
        self._longest_gap_s, self._last_step, self._silent = 0.0, 0, False
        self._over = False
        while True:
            self._source = LogSource(self.path, Recorder(self.columns), self.run, self._wait)
            self._files, self._replaced = self._stat(), False
            replay = examine(self._source, self._pace, self._tell)
            # Some formats cannot be read as they grow, and verl empties its file at each launch.
            read = self._files
            while not self._replaced and self._files == read and self._wait():
                pass
            if self._over:
                diagnosis = conclude(self._source, replay)
                findings = sorted(diagnosis.findings + self._silences, key=lambda f: f.step)
                return replace(diagnosis, findings=findings)

    def _wait(self) -> bool:
        """Called at the end of what is written so far. Returns whether to read on."""
        if self._over or self._replaced:
            return False
        recorder, now = self._source.recorder, self.clock()
        progress = (recorder.records, recorder.ending.advances)
        if progress != self._progress:
            if self._progress is not None and not self._silent:
                self._longest_gap_s = max(self._longest_gap_s, now - self._moved_at)
            self._progress, self._moved_at, self._silent = progress, now, False
        quiet = now - self._moved_at >= self._limit_s()
        ended = recorder.ending.ended
        # A bare exception may be one that the run survives, which only silence can rule out.
        dead = quiet if ended == "error" else ended != "unknown"
        self._over = self.stopped() or (dead and now - self._grew_at >= _SETTLE_S)
        if quiet and ended in ("unknown", "error") and not self._silent and not self._over:
            self._fall_silent(now)
        if self._over:
            return False
        self.sleep(_POLL_S)
        self._look_again()
        return not self._replaced

    def _look_again(self) -> None:
        old, files = self._files, self._stat()
        if files and files != old:
            self._files, self._grew_at = files, self.clock()
            self._replaced = any(
                name in old and (inode != old[name][0] or size < old[name][1])
                for name, (inode, size, _) in files.items()
            )

    def _limit_s(self) -> float:
        if self.silence_s is not None:
            return self.silence_s
        if not self._longest_gap_s:
            return _UNKNOWN_SILENCE_S
        return max(_LEAST_SILENCE_S, _SILENT_GAPS * self._longest_gap_s)

    def _pace(self, signals: Signals) -> None:
        """What was logged before we came shows how long the job takes between records."""
        steps = min(signals.step - self._last_step, 1 if not self._last_step else 1000)
        if signals.step_seconds and steps * signals.step_seconds < 86400:
            self._longest_gap_s = max(self._longest_gap_s, steps * signals.step_seconds)
        self._last_step = signals.step

    def _fall_silent(self, now: float) -> None:
        seconds, self._silent = now - self._moved_at, True
        seen = f"the log has been silent for {seconds:.0f} s, so the job may have hung or died"
        self._silences.append(
            Verdict("silent", self._last_step, "alarm", seen, {"seconds": seconds})
        )
        self.on_finding(self._silences[-1])

    def _tell(self, finding: Verdict) -> None:
        if (finding.rule, finding.step) not in self._told:
            self._told.add((finding.rule, finding.step))
            self.on_finding(finding)

    def _stat(self) -> dict[Path, tuple[int, int, int]]:
        try:
            stats = {path: path.stat() for path in self._source.files()}
        except OSError:
            return {}  # It is being replaced.
        return {path: (s.st_ino, s.st_size, s.st_mtime_ns) for path, s in stats.items()}
