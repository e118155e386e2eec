"""Finds out what kind of log a path holds, and streams its records."""

import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autotune.outside.logs import console, json_logs, own_runs, tables
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.text import LogText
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
_CHUNK = 1 << 18


@dataclass
class LogSource:
    """One log. Iterating reads it once, and fills in `recorder`."""

    path: Path
    recorder: Recorder = field(default_factory=Recorder)
    run: str | None = None
    """Which run to read, where a file or folder holds several."""
    wait: Callable[[], bool] | None = None
    """Called at the end of a growing file, to say whether to look for more."""

    def __iter__(self) -> Iterator[Signals]:
        try:
            files = self.files()
            if files[0].match(_EVENT_FILES):
                yield from self._events(files)
            else:
                yield from self._text(files[0])
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read ({error.strerror})") from None

    def files(self) -> list[Path]:
        """The log, then whatever else says how its job stands."""
        path = self._choose_file() if self.path.is_dir() else self.path
        if path.is_dir():
            return list(path.glob(_EVENT_FILES))
        return [path, *path.parent.glob("result.json")] if path.name == "metrics.jsonl" else [path]

    def _choose_file(self) -> Path:
        """The log in a folder; or, for TensorBoard, the folder of one run's event files."""
        for name in ("metrics.jsonl", "trainer_state.json", "files/output.log"):
            if (self.path / name).is_file():
                return self.path / name
        if (self.path / "trials").is_dir():
            raise InputError(f"{self.path} is a study. Name one trial, such as trials/000.")
        folders = {
            str(path.parent.relative_to(self.path)): path.parent
            for depth in range(5)
            for path in self.path.glob("*/" * depth + _EVENT_FILES)
        }
        runs = sorted(folders, key=lambda name: (name == ".", name), reverse=True)
        if run := self.recorder.choose_run(runs, self.run, "folder"):
            return folders[run]
        states = list(self.path.glob("checkpoint-*/trainer_state.json"))
        if not states:
            raise InputError(f"{self.path}: this folder holds no log. Expected {FORMATS}.")
        return max(states, key=lambda path: (len(path.parent.name), path.parent.name))

    def _events(self, files: list[Path]) -> Iterator[Signals]:
        from autotune.outside.logs.event_files import event_rows  # Protobuf is slow to import.

        self.recorder.format = "tensorboard"
        return self.recorder.add_all(event_rows(files))

    def _text(self, path: Path) -> Iterator[Signals]:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the log to a file first.")
        with open_bytes(path) as binary:
            # Metrics are ASCII, so only the form of Unicode matters. Bars redraw with `\r`.
            encoding = json.detect_encoding(binary.peek())
            stream = io.TextIOWrapper(binary, encoding, "replace", newline="")

            def chunks() -> Iterator[str]:
                while (chunk := stream.read(_CHUNK)) or (
                    text.read_as_it_grows and self.wait and self.wait()
                ):
                    if chunk:
                        yield chunk

            text = LogText(path, "", chunks(), self.run)
            while _too_short(text.head) and (more := next(text.rest, "")):
                text.head += more
            try:
                yield from next(filter(None, (read(text, self.recorder) for read in _READERS)))
            except InputError as error:
                raise InputError(f"{path}: {error}") from None


def _too_short(head: str) -> bool:
    """Whether a file that is still being written has yet to show its format."""
    return len(head) < 1000 and head.count("\n") < 2 and not head.rstrip().endswith(("}", "]"))
