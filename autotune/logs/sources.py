"""Finds out what kind of log a path holds, and streams its records."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from autotune.logs import event_files, json_logs, own_runs, tables
from autotune.logs.console import LONGEST_LINE, ConsoleParser
from autotune.logs.records import Recorder
from autotune.logs.rows import Row
from trainer.data.text import open_text
from trainer.errors import InputError
from trainer.signals import Signals

FORMATS = (
    "verl's console output or JSONL; TRL's console output, log history or trainer_state.json; "
    "OpenRLHF's console output; a CSV or JSONL file with a reward column; a TensorBoard folder; "
    "or an autotune run"
)

_CHUNK = 1 << 18
_LINE_END = re.compile(r"\r\n?")


@dataclass
class Source:
    """One log. Iterating reads it once, and fills in `recorder`."""

    path: Path
    recorder: Recorder = field(default_factory=Recorder)
    run: str | None = None
    """Which run to read, where a file or folder holds several."""
    wait: Callable[[], bool] | None = None
    """Called at the end of a growing file, to say whether to look for more. Formats that are
    rewritten, or that need other files, are read once all the same."""

    def __iter__(self) -> Iterator[Signals]:
        try:
            files = self.files()
            if files[0].match(event_files.PATTERN):
                yield from self._events(files)
            else:
                yield from self._text(files[0])
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read ({error.strerror})") from None

    def files(self) -> list[Path]:
        """The log, then whatever else says how its job stands."""
        path = self._choose_file() if self.path.is_dir() else self.path
        if path.is_dir():
            return list(path.glob(event_files.PATTERN))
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
            for path in self.path.glob("*/" * depth + event_files.PATTERN)
        }
        if self.run is not None and self.run not in folders:
            raise InputError(f"{self.path} has no run `{self.run}`. It has: {', '.join(folders)}")
        if folders:
            name = self.run or ("." if "." in folders else max(folders))
            if self.run is None and (others := sorted(folders.keys() - {name})):
                self.recorder.notice(
                    f"The folder holds {len(folders)} runs, and this is `{name}`. "
                    f"Pick another with --run: {', '.join(others[:8])}."
                )
            return folders[name]
        states = list(self.path.glob("checkpoint-*/trainer_state.json"))
        if not states:
            raise InputError(f"{self.path}: this folder holds no log. Expected {FORMATS}.")
        return max(states, key=lambda path: (len(path.parent.name), path.parent.name))

    def _events(self, files: list[Path]) -> Iterator[Signals]:
        self.recorder.format = "tensorboard"
        return self._records(event_files.event_rows(files))

    def _text(self, path: Path) -> Iterator[Signals]:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save the log to a file first.")
        with open_text(path, errors="replace") as stream:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(newline="")  # Progress bars redraw themselves with `\r`.
            chunks = self._chunks(stream.read)
            head = next(chunks, "")
            while _too_short(head) and (more := next(chunks, "")):
                head += more
            try:
                yield from self._read(path, head, chunks)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None

    def _read(self, path: Path, head: str, chunks: Iterator[str]) -> Iterator[Signals]:
        recorder = self.recorder
        if own_runs.is_metrics(head):
            self.wait = None
            return own_runs.run_records(_lines(chain([head], chunks)), path, recorder)
        if json_logs.is_document(head):
            self.wait = None
            self._find_checkpoints(path.parent)
            return self._records(json_logs.document_rows(head, chunks, recorder))
        layout = tables.find_layout(head, path.name, recorder.keys.named)
        if layout is not None:
            recorder.format = "csv"
            lines = _lines(chain([head], chunks))
            return self._records(tables.table_rows(lines, layout, recorder, self.run))
        return _console(ConsoleParser(recorder), chain([head], chunks))

    def _find_checkpoints(self, folder: Path) -> None:
        """`trainer_state.json` lies in a checkpoint, or beside them."""
        root = folder.parent if folder.name.startswith("checkpoint-") else folder
        for path in root.glob("checkpoint-*"):
            if (step := path.name.removeprefix("checkpoint-")).isdecimal():
                self.recorder.checkpoints.add(int(step), str(path))

    def _chunks(self, read: Callable[[int], str]) -> Iterator[str]:
        while (chunk := read(_CHUNK)) or (self.wait is not None and self.wait()):
            if chunk:
                yield chunk

    def _records(self, rows: Iterable[Row]) -> Iterator[Signals]:
        return filter(None, map(self.recorder.add, rows))


def _too_short(head: str) -> bool:
    """Whether a file that is still being written has yet to show its format."""
    return len(head) < 1000 and head.count("\n") < 2 and not head.rstrip().endswith(("}", "]"))


def _console(parser: ConsoleParser, chunks: Iterable[str]) -> Iterator[Signals]:
    for chunk in chunks:
        yield from parser.feed(chunk)
    yield from parser.close()


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Lines that end in `\\n`, however they ended in the file. A torn last one has no end."""
    rest, split_end = "", False
    for chunk in chunks:
        text = rest + (chunk.removeprefix("\n") if split_end else chunk)
        split_end = chunk.endswith("\r")
        *lines, rest = _LINE_END.sub("\n", text).split("\n")
        rest = rest[:LONGEST_LINE]
        yield from (line + "\n" for line in lines)
    if rest:
        yield rest
