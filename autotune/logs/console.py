"""Reads a trainer's console output as it arrives."""

import re
from collections.abc import Iterator
from itertools import chain

from autotune.integrations.log_format import LineFormat, LogRow
from autotune.logs.line_formats import LINE_FORMATS
from autotune.logs.progress import ProgressBar
from autotune.logs.records import Recorder
from autotune.logs.text import LONGEST_LINE, LogText
from trainer.signals import Signals

_COLOUR = re.compile(r"(?:\x1b|\^\[|␛|#033)\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"(?:\s+|\((?:[^()]{0,80}pid=\d[^()]{0,40}|raylet[^()]{0,40})\)|\[(?:rank|default)\d+\]:"
    r"|\d{4}-\d\d-\d\d[T ][\d:.,]+Z?|\d{1,4}: )*"
)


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
        self._formats = LINE_FORMATS
        self._unfinished = ""
        self._line_number = 1
        self._fewest_values = 0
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
        closed = line.rstrip().endswith("}")
        torn = row is not None and not closed and len(row.values) < self._fewest_values
        return [] if torn else self._parts([line])

    def _parts(self, parts: list[str]) -> list[Signals]:
        return [record for part in parts if part and (record := self._line(part[:LONGEST_LINE]))]

    def _line(self, raw: str) -> Signals | None:
        line = _COLOUR.sub("", raw) if "[" in raw else raw
        prefix = _PREFIX.match(line)
        line = line[prefix.end() if prefix else 0 :].rstrip()
        is_bar = self._follow_bar(line, blank=not line and raw.endswith("  "))
        if not line:
            return None
        for index, line_format in enumerate(self._formats):
            if row := line_format.parse(line):
                record = self._add(line_format, row)
                if record is not None and record.reward is not None:
                    self._formats = self._formats[: index + 1]
                    self._fewest_values = min(self._fewest_values or 1 << 30, len(row.values))
                if record is not None and (record.reward is not None or not self.recorder.format):
                    self.recorder.format = line_format.name
                return record
        if is_bar:
            # A traceback or a scheduler's message may start on the bar's own line.
            line = line.partition("]")[2].strip()
        else:
            self._bar.other_text(line)
        self.recorder.ending.feed(line, self._line_number)
        self.recorder.checkpoints.feed(line)
        return None

    def _follow_bar(self, line: str, blank: bool) -> bool:
        before = self._bar.position
        is_bar = self._bar.feed(line, blank)
        # Ray forwards the bar of a step that is already logged late, often after the traceback.
        late = self._bar.position == self.recorder.step and self.recorder.ending.failure is not None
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
        before = self.recorder.step
        record = self.recorder.add(row)
        if record is None or record.step == before:
            return record
        if record.step > self._bar.position:
            self.recorder.ending.advance()
        elif not line_format.steps_from_bar:
            # Only TRL's metrics are buffered, and so can arrive after a later step's traceback.
            self.recorder.ending.survive()
        return record

    def _place(self, row: LogRow) -> LogRow:
        values = row.values
        if "step" in values or "global_step" in values or "train_runtime" in values:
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
