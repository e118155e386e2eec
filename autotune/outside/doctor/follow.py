"""Watches a log while its job runs, by reading it again whenever it has changed."""

import time
from collections.abc import Callable
from pathlib import Path

from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.doctor.doctor import conclude
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.sources import log_files, read_log
from autotune.watchdog.history import Track
from autotune.watchdog.verdict import Verdict

_POLL_S, _REST = 0.25, 4
"""It rests that many times as long as it has read, so a large log does not take a whole core."""
_SETTLE_S = 2.0
"""How long a job that has said it is over may still add its last words."""
_SILENT_GAPS, _LEAST_SILENCE_S, _UNKNOWN_SILENCE_S = 5, 60.0, 900.0


def follow(
    path: Path,
    new_recorder: Callable[[], Recorder],
    on_finding: Callable[[Verdict], None],
    silence_s: float | None,
    stopped: Callable[[], bool],
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> Diagnosis:
    """Reports each finding as it appears, until the job ends or `stopped` says so.

    `silence_s` is how long the job may go without a step. By default it follows the longest pause.
    """
    files, progress, longest_gap_s = None, None, 0.0
    # Neither the time before the first look nor a silence is one of the job's pauses.
    silent = True
    told: set[tuple[str, int]] = set()
    silences: list[Verdict] = []
    moved_at = clock()
    while True:
        now, found = clock(), _stat(path, new_recorder())
        if files is None or (found and found != files):
            files, grew_at = found, now
            diagnosis = Diagnosis(read_log(path, recorder := new_recorder()), recorder)
            for finding in [one for one in diagnosis.findings if (one.rule, one.step) not in told]:
                told.add((finding.rule, finding.step))
                on_finding(finding)
        if (latest := (recorder.records, recorder.ending.advances)) != progress:
            logged_s = _pause_s(diagnosis.history["step_seconds"])
            longest_gap_s = max(longest_gap_s, logged_s, (now - moved_at) * (not silent))
            progress, moved_at, silent = latest, now, False
        usual_s = max(_LEAST_SILENCE_S, _SILENT_GAPS * longest_gap_s)
        quiet = now - moved_at >= (silence_s or (usual_s if longest_gap_s else _UNKNOWN_SILENCE_S))
        ended = recorder.ending.ended
        # A bare exception may be one that the run survives, which only silence can rule out.
        dead = quiet if ended == "error" else ended != "unknown"
        if stopped() or (dead and now - grew_at >= _SETTLE_S):
            diagnosis.findings = sorted(diagnosis.findings + silences, key=lambda one: one.step)
            return conclude(path, recorder, diagnosis)
        if quiet and ended in ("unknown", "error") and not silent:
            seconds, step, silent = now - moved_at, diagnosis.last_step or 0, True
            seen = f"the log has been silent for {seconds:.0f} s, so the job may have hung or died"
            silences.append(Verdict("silent", step, "alarm", seen, {"seconds": seconds}))
            on_finding(silences[-1])
        for _ in range(1 + int(_REST * (clock() - now) / _POLL_S)):
            sleep(0 if stopped() else _POLL_S)


def _pause_s(step_seconds: Track) -> float:
    """What was logged before we came shows how long the job takes between records."""
    steps = step_seconds.steps[-2:]
    pause_s = max(step_seconds.values, default=0) * (steps[1] - steps[0] if steps[1:] else 1)
    return pause_s if pause_s < 86400 else 0


def _stat(path: Path, recorder: Recorder) -> list[tuple[int, int]]:
    try:
        return [(one.st_size, one.st_mtime_ns) for one in map(Path.stat, log_files(path, recorder))]
    except OSError:
        return []  # It is being replaced.
