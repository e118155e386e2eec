"""Finds out what kind of log a path holds, and streams its records."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from autotune.outside.logs import console, json_logs, own_runs, tables
from autotune.outside.logs.log_format import LONGEST_LINE, LogText, by_step
from autotune.outside.logs.records import Recorder
from trainer.data.text import open_bytes
from trainer.errors import InputError
from trainer.signals import Signals

FORMATS = (
    "verl's console output or JSONL; TRL's console output, log history or trainer_state.json; "
    "the console of OpenRLHF, ms-swift, slime, NeMo-RL or DeepSpeed-Chat; a CSV or JSONL file with "
    "a reward column; a notebook or a Kaggle log; a TensorBoard folder; or an autotune run"
)

# The first reader that knows a text reads it. The console's takes any.
_READERS = (own_runs.read, json_logs.read, tables.read, console.read)
_EVENT_FILES = "*tfevents*"
_HEAD = 1 << 18


def read_log(path: Path, recorder: Recorder) -> Iterator[Signals]:
    """Whatever else the log says goes to `recorder`."""
    try:
        files = log_files(path, recorder)
        if files[0].match(_EVENT_FILES):
            from autotune.outside.logs.event_files import scalars  # Protobuf is slow to import.

            recorder.format = "tensorboard"
            yield from recorder.add_all(row for file in files for row in by_step(scalars(file)))
        else:
            yield from _text(files[0], recorder)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None


def log_files(path: Path, recorder: Recorder) -> list[Path]:
    """The log, then whatever else says how its job stands."""
    path = _choose_file(path, recorder) if path.is_dir() else path
    if path.is_dir():
        return sorted(path.glob(_EVENT_FILES))  # A name starts with the time of its launch.
    return [path, *path.parent.glob("result.json")] if path.name == "metrics.jsonl" else [path]


def _choose_file(root: Path, recorder: Recorder) -> Path:
    """The log in a folder; or, for TensorBoard, the folder of one run's event files."""
    for name in ("metrics.jsonl", "trainer_state.json", "files/output.log"):
        if (root / name).is_file():
            return root / name
    if (root / "trials").is_dir():
        raise InputError(f"{root} is a study. Name one trial, such as trials/000.")
    events = (path for depth in range(5) for path in root.glob("*/" * depth + _EVENT_FILES))
    folders = {str(path.parent.relative_to(root)) for path in events}
    runs = sorted(folders, key=lambda name: (name == ".", name), reverse=True)
    if run := recorder.choose_run(runs, "folder"):
        return root / run
    if not (states := list(root.glob("checkpoint-*/trainer_state.json"))):
        raise InputError(f"{root}: this folder holds no log. Expected {FORMATS}.")
    return max(states, key=lambda path: (len(path.parent.name), path.parent.name))


def _text(path: Path, recorder: Recorder) -> Iterator[Signals]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save the log to a file first.")
    with open_bytes(path) as binary:
        # Metrics are ASCII, so only the form of Unicode matters. Bars redraw with `\r`.
        encoding = json.detect_encoding(binary.peek())
        stream = io.TextIOWrapper(binary, encoding, "replace", newline="")
        text = LogText(path, stream.read(_HEAD) + stream.readline(LONGEST_LINE), stream)
        try:
            yield from next(filter(None, (read(text, recorder) for read in _READERS)))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
