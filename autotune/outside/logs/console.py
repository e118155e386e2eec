"""Reads a trainer's console output as it arrives."""

import re
from collections.abc import Iterator
from itertools import chain

from autotune.outside.logs import home_made
from autotune.outside.logs.log_format import LONGEST_LINE, LineFormat, LogRow, LogText, json_object
from autotune.outside.logs.progress import ProgressBar
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.trainers import TRAINERS
from trainer.signals import Signals

_COLOUR = re.compile(r"(?:\x1b|\^\[|␛|#033)\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"(?:\s+|\((?:[^()]{0,80}pid=\d[^()]{0,40}|raylet[^()]{0,40})\)|\[(?:rank|default)\d+\]:"
    r"|\d{4}-\d\d-\d\d[T ][\d:.,]+Z?|\d{1,4}: )*"
)


_WORKER = re.compile(r"\((?!raylet)[^()]*pid=\d")
_STEP_KEYS = ("step", "global_step", "global_step/max_steps", "iteration")


def read(text: LogText, recorder: Recorder) -> Iterator[Signals]:
    parser = ConsoleParser(recorder)
    for chunk in chain([text.head], iter(lambda: text.rest.read(LONGEST_LINE), "")):
        yield from parser.feed(chunk)
    yield from parser.close()


class ConsoleParser:
    """Feed it text in pieces of any size. What is not a record goes to `recorder`."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self.recorder = recorder or Recorder()
        self._bar = ProgressBar()
        self._formats = (
            *(line_format for trainer in TRAINERS for line_format in trainer.line_formats),
            LineFormat("jsonl", home_made.json_line),
            LineFormat("table", home_made.PrintedTable().parse),
            LineFormat("text", home_made.pairs),
        )
        """Once a log has shown one format, those below it are other people's lines."""
        self._open = LogRow({})
        self._open_format: LineFormat | None = None
        """Set while a record that spans lines is still to end."""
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
        for line_format in self._formats:
            row = line_format.parse(line)
            if row and (row.part in (None, "first") or line_format is self._open_format):
                return self._gather(line_format, row)
        if is_bar:
            # A traceback or a scheduler's message may start on the bar's own line.
            line = line.partition("]")[2].strip()
        else:
            self._bar.other_text()
            in_json = line.startswith('{"') and (self.recorder.format or "").endswith("jsonl")
            if in_json and not (self._closing or json_object(line)):
                self.recorder.drop(self._line_number)
        # A record that is still open would seem to have outlived the error.
        ends = line.startswith("Traceback") and "reward" in str(self._open.values).lower()
        records = self._end_record() if ends else []
        recorder, in_worker = self.recorder, bool(prefix and _WORKER.search(prefix))
        recorder.ending.feed(line, self._line_number, in_worker=in_worker)
        recorder.checkpoints.feed(line)
        if not recorder.records:
            recorder.settings.feed(line)
            mode = recorder.settings.get("loss_agg_mode")
            recorder.keys.sums_losses |= mode == "seq-mean-token-sum"
        return records

    def _gather(self, line_format: LineFormat, row: LogRow) -> list[Signals]:
        records = []
        if row.part in (None, "first"):
            records = self._end_record()
            self._open_format, self._open = line_format, row
        else:
            self._open = self._open._replace(values={**self._open.values, **row.values})
        return records + self._end_record() if row.part in (None, "last") else records

    def _end_record(self) -> list[Signals]:
        line_format, self._open_format = self._open_format, None
        if line_format is None or (record := self._add(line_format, self._open)) is None:
            return []
        if record.reward is not None:
            self._formats = self._formats[: self._formats.index(line_format) + 1]
            self._fewest_values = min(self._fewest_values or 1 << 30, len(self._open.values))
        if record.reward is not None or not self.recorder.format:
            self.recorder.format = line_format.name
        return [record]

    def _follow_bar(self, line: str, blank: bool) -> bool:
        before = self._bar.position
        is_bar = self._bar.feed(line, blank)
        # Ray forwards the bar of a step that is already logged late, often after the traceback.
        late = self._bar.position == self.recorder.step and self.recorder.ending.errors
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
                return LogRow(values, self._bar.step)
            if self.recorder.keys.read(values).keys() <= {"epoch"}:
                return row
        stated = self.recorder.settings.get("logging_steps", "").removesuffix(".0")
        every = int(stated[:6]) if stated.isdecimal() else 0
        step = self._bar.next_step(every or 1)
        if self._bar.total is None and not every:
            self.recorder.notice("The log gives no steps, so records are counted in their place.")
        return LogRow(values, step)
