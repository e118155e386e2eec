"""Reads a log to its end, and diagnoses it."""

from collections.abc import Mapping
from pathlib import Path

from autotune.outside.doctor.diagnosis import Diagnosis, OnRecord
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.sources import FORMATS, read_log
from trainer.errors import InputError

_KEYS_SHOWN = 40


def diagnose(
    path: Path,
    *,
    columns: Mapping[str, str] | None = None,
    run: str | None = None,
    on_record: OnRecord = None,
) -> Diagnosis:
    recorder = Recorder(columns, run)
    return conclude(path, recorder, Diagnosis(read_log(path, recorder), recorder, on_record))


def conclude(path: Path, recorder: Recorder, diagnosis: Diagnosis) -> Diagnosis:
    """A log that shows no reward is refused, unless it shows a crash or a loss that is NaN."""
    keys, seen = recorder.keys, sorted(filter(None, recorder.keys.seen))
    listed = ", ".join(seen[:_KEYS_SHOWN]) + ", …" * (len(seen) > _KEYS_SHOWN)
    if missing := [key for signal, key in keys.columns.items() if signal not in keys.best]:
        raise InputError(
            f"{path}: no numbers under `{missing[0]}`. Its keys are: {listed or 'none'}."
        )
    if nonsense := recorder.nonsense_in_steps():
        raise InputError(
            f"{path}: its steps make no sense: {nonsense}. Write them as plain whole "
            "numbers in order, or name the right key with --column step=KEY."
        )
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
