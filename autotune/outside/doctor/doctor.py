"""Reads a log to its end, or for as long as it grows, and diagnoses it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.doctor.replay import Replay
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.sources import FORMATS, LogSource
from autotune.watchdog.verdict import Verdict
from trainer.errors import InputError
from trainer.signals import Signals

_KEYS_SHOWN = 40


def diagnose(
    path: Path,
    *,
    columns: Mapping[str, str] | None = None,
    run: str | None = None,
    on_record: Callable[[Signals], None] | None = None,
) -> Diagnosis:
    source = LogSource(path, Recorder(columns), run)
    return conclude(source, examine(source, on_record))


def examine(
    source: LogSource,
    on_record: Callable[[Signals], None] | None = None,
    on_finding: Callable[[Verdict], None] | None = None,
) -> Replay:
    replay = Replay()
    for signals in source:
        findings = replay.observe(signals)
        if on_record:
            on_record(signals)
        if on_finding:
            for finding in findings:
                on_finding(finding)
    return replay


def conclude(source: LogSource, replay: Replay) -> Diagnosis:
    """A log that shows no reward is refused, unless it shows a crash or a loss that is NaN."""
    recorder = source.recorder
    seen = sorted(filter(None, recorder.keys.seen))
    listed = ", ".join(seen[:_KEYS_SHOWN]) + ", …" * (len(seen) > _KEYS_SHOWN)
    if missing := recorder.keys.missing():
        raise InputError(
            f"{source.path}: no numbers under `{missing[0]}`. Its keys are: {listed or 'none'}."
        )
    if nonsense := recorder.nonsense_in_steps():
        raise InputError(
            f"{source.path}: its steps make no sense: {nonsense}. Write them as plain whole "
            "numbers in order, or name the right key with --column step=KEY."
        )
    diagnosis = replay.diagnosis(recorder)
    if diagnosis.history["reward"] or diagnosis.verdict != "healthy":
        if diagnosis.sound and recorder.lost_too_much():
            raise InputError(
                f"{source.path}: too little of it can be read to call the run healthy. "
                + " ".join(diagnosis.notices)
            )
        return diagnosis
    if diagnosis.failure:
        notice = f"No reward was found. The doctor reads {FORMATS}."
        return replace(diagnosis, verdict="stalled", notices=[notice])
    found = "no training metrics. If it is a table, name its reward with --column reward=KEY"
    if len(seen) > 1 and (recorder.format or recorder.records):
        found = f"no reward among its keys: {listed}. Name it with --column reward=KEY"
    raise InputError(f"{source.path}: found {found}. The doctor reads {FORMATS}.")
