"""Reads a trainer's console output as it arrives."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from autotune.outside.logs.key_table import meaning
from autotune.outside.logs.line_formats import line_formats
from autotune.outside.logs.log_format import LineFormat, LogRow, json_object
from autotune.outside.logs.progress import ProgressBar
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.text import LONGEST_LINE, LogText
from trainer.signals import Signals

_COLOUR = re.compile(r"(?:\x1b|\^\[|␛|#033)\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"(?:\s+|\((?:[^()]{0,80}pid=\d[^()]{0,40}|raylet[^()]{0,40})\)|\[(?:rank|default)\d+\]:"
    r"|\d{4}-\d\d-\d\d[T ][\d:.,]+Z?|\d{1,4}: )*"
)


_WORKER = re.compile(r"\((?!raylet)[^()]*pid=\d")
_STEP_KEYS = ("step", "global_step", "global_step/max_steps", "iteration")
_MOST_LINES_BETWEEN = 3


@dataclass
class _OpenRecord:
    """A record that spans lines, as far as it has come."""

    values: dict[str, object]
    step: int | None
    format: int
    """The place among the line formats of the one that gave its reward, or else began it."""
    line_number: int


def read(text: LogText, recorder: Recorder) -> Iterator[Signals]:
    parser = ConsoleParser(recorder)
    for chunk in chain([text.head], text.rest):
        yield from parser.feed(chunk)
    yield from parser.close()


class ConsoleParser:
    """Feed it text in pieces of any size. What is not a record goes to `recorder`."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self.recorder = recorder or Recorder()
        self._bar = ProgressBar()
        self._formats = line_formats()
        self._open: _OpenRecord | None = None
        self._unfinished = ""
        self._line_number = 1
        self._fewest_values, self._closing = 0, False
        self._bar_values: object = None

    def feed(self, text: str) -> list[Signals]:
        """The records in the lines that `text` completes."""
        records = []
        *lines, rest = (self._unfinished + text).split("\n")
        for line in lines:
            records += self._parts(line.split("\r"))
            self._line_number += 1
        *parts, rest = rest.split("\r")
        self._unfinished = rest[:LONGEST_LINE]
        return records + self._parts(parts)

    def close(self) -> list[Signals]:
        """Read a last line that lacks its line end, unless it is torn."""
        line, self._unfinished = self._unfinished, ""
        row = self._formats[-1].parse(_COLOUR.sub("", line))
        closed = line.rstrip().endswith(("}", "},"))
        self._closing = not closed
        torn = row and not (closed or row.part) and len(row.values) < self._fewest_values
        return ([] if torn else self._parts([line])) + self._end_record()

    def _parts(self, parts: list[str]) -> list[Signals]:
        return [record for part in parts if part for record in self._line(part[:LONGEST_LINE])]

    def _line(self, raw: str) -> list[Signals]:
        line = _COLOUR.sub("", raw) if "[" in raw else raw
        line = line.replace("\u00a0", " ")
        prefix = found[0] if (found := _PREFIX.match(line)) else ""
        line = line[len(prefix) :].rstrip()
        is_bar = self._follow_bar(line, blank=not line and raw.endswith("  "))
        if not line:
            return []
        records: list[Signals] = []
        for index, line_format in enumerate(self._formats):
            row = line_format.parse(line)
            if row and row.part is None:
                return self._end_record() + self._take(index, row)
            if row and (row.part == "first" or self._continues(index)):
                records = self._gather(index, row)
                if not line_format.loose:
                    return records
                break
        if is_bar:
            # A traceback or a scheduler's message may start on the bar's own line.
            line = line.partition("]")[2].strip()
        else:
            self._bar.other_text(line)
            in_json = line.startswith('{"') and (self.recorder.format or "").endswith("jsonl")
            if in_json and not (self._closing or json_object(line)):
                self.recorder.drop(self._line_number)
        if self._open and line.startswith("Traceback") and _rewards(self._open.values):
            records += self._end_record()  # Or the record would seem to have outlived the error.
        self.recorder.other_text(
            line, self._line_number, in_worker=bool(prefix and _WORKER.search(prefix))
        )
        return records

    def _continues(self, index: int) -> bool:
        if self._open is None or index < self._open.format:
            return False
        near = self._line_number - self._open.line_number <= _MOST_LINES_BETWEEN + 1
        return near or not self._formats[index].loose

    def _gather(self, index: int, row: LogRow) -> list[Signals]:
        records, record = [], self._open
        if row.part == "first" or record is None:
            # A line that names only the epoch belongs to the step that follows it.
            epoch = (
                record.values
                if record and "total_epochs" in record.values and record.step is None
                else {}
            )
            records = self._end_record()
            record = self._open = _OpenRecord(dict(epoch), row.step, index, 0)
        if rewards := _rewards(row.values):
            if self._formats[index].loose and not record.values.keys().isdisjoint(rewards):
                self._open = None  # These are the rewards of single responses.
                return records
            if not _rewards(record.values):
                record.format = index
        record.values.update(row.values)
        record.line_number = self._line_number
        return records + self._end_record() if row.part == "last" else records

    def _end_record(self) -> list[Signals]:
        record, self._open = self._open, None
        if record is None:
            return []
        if self._formats[record.format].loose:
            # `Step 2:` in a response, with its `Reward: 1` below, is no record.
            bare = len(record.values) < 3 and not any("/" in str(v) for v in record.values.values())
            if bare or not any("reward" in key.lower() for key in _rewards(record.values)):
                return []
        return self._take(record.format, LogRow(record.values, record.step))

    def _take(self, index: int, row: LogRow) -> list[Signals]:
        line_format = self._formats[index]
        record = self._add(line_format, row)
        if record is None:
            return []
        if record.reward is not None:
            self._formats = self._formats[: index + 1]
            self._fewest_values = min(self._fewest_values or 1 << 30, len(row.values))
        if record.reward is not None or not self.recorder.format:
            self.recorder.format = line_format.name
        return [record]

    def _follow_bar(self, line: str, blank: bool) -> bool:
        before = self._bar.position
        is_bar = self._bar.feed(line, blank)
        # Ray forwards the bar of a step that is already logged late, often after the traceback.
        late = self._bar.position == self.recorder.step and self.recorder.ending.suspect is not None
        if self._bar.position > before and not late:
            # TRL's bar has no name. It is full before the last metrics are out.
            done = self._bar.position == self._bar.total and line.startswith("Train")
            (self.recorder.ending.finish if done else self.recorder.ending.advance)()
        return is_bar

    def _add(self, line_format: LineFormat, row: LogRow) -> Signals | None:
        if line_format.redrawn:
            if row.values == self._bar_values:
                return None
            self._bar_values = row.values
        elif line_format.steps_from_bar:
            row = self._place(row)
        before = self.recorder.records
        record = self.recorder.add(row)
        # Older verl logs its final validation as one more step, which is no more training.
        if record is None or self.recorder.records == before or self.recorder.at_last_step:
            return record
        if record.step > self._bar.position:
            self.recorder.ending.advance()
        elif not line_format.steps_from_bar:
            # Only TRL's metrics are buffered, and so can arrive after a later step's traceback.
            self.recorder.ending.survive()
        return record

    def _place(self, row: LogRow) -> LogRow:
        values = row.values
        if "train_runtime" in values or not values.keys().isdisjoint(_STEP_KEYS):
            return row
        if "loss" not in values:
            if any(key.startswith("eval_") for key in values):
                return LogRow(values, self._bar.last_step)
            if self.recorder.keys.read(values).keys() <= {"epoch"}:
                return row
        step = self._bar.next_step()
        if self._bar.total is None and not self._bar.interval_known:
            self.recorder.notice("The log gives no steps, so records are counted in their place.")
        return LogRow(values, step)


def _rewards(values: Mapping[str, object]) -> list[str]:
    return [key for key in values if (found := meaning(key)) and found[0] == "reward"]
