"""Reads a log to its end, and diagnoses it."""

from collections.abc import Callable, Mapping
from pathlib import Path

from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.doctor.replay import Replay
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.sources import FORMATS, read_log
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
    recorder = Recorder(columns, run)
    return conclude(path, recorder, examine(path, recorder, on_record))


def examine(
    path: Path, recorder: Recorder, on_record: Callable[[Signals], None] | None = None
) -> Replay:
    replay = Replay()
    for signals in read_log(path, recorder):
        replay.observe(signals)
        if on_record:
            on_record(signals)
    return replay


def conclude(path: Path, recorder: Recorder, replay: Replay) -> Diagnosis:
    """A log that shows no reward is refused, unless it shows a crash or a loss that is NaN."""
    seen = sorted(filter(None, recorder.keys.seen))
    listed = ", ".join(seen[:_KEYS_SHOWN]) + ", …" * (len(seen) > _KEYS_SHOWN)
    if missing := recorder.keys.missing():
        raise InputError(
            f"{path}: no numbers under `{missing[0]}`. Its keys are: {listed or 'none'}."
        )
    if nonsense := recorder.nonsense_in_steps():
        raise InputError(
            f"{path}: its steps make no sense: {nonsense}. Write them as plain whole "
            "numbers in order, or name the right key with --column step=KEY."
        )
    diagnosis = Diagnosis(replay, recorder)
    if diagnosis.history["reward"] or diagnosis.verdict != "healthy":
        if diagnosis.sound and recorder.lost_too_much():
            raise InputError(
                f"{path}: too little of it can be read to call the run healthy. "
                + " ".join(diagnosis.notices)
            )
        return diagnosis
    if diagnosis.failure:
        diagnosis.verdict = "stalled"
        diagnosis.notices = [f"No reward was found. The doctor reads {FORMATS}."]
        return diagnosis
    found = "no training metrics. If it is a table, name its reward with --column reward=KEY"
    if len(seen) > 1 and (recorder.format or recorder.records):
        found = f"no reward among its keys: {listed}. Name it with --column reward=KEY"
    raise InputError(f"{path}: found {found}. The doctor reads {FORMATS}.")
