"""Turns rows into one record a step, and gathers what else the log says about the job."""

import math
from collections.abc import Iterable, Iterator, Mapping

from autotune.integrations.log_format import LogRow, number
from autotune.logs.checkpoints import LoggedCheckpoints
from autotune.logs.ending import Ending
from autotune.logs.keys import KeyMap
from trainer.signals import Signals

_VALIDATION = frozenset(("score", "monitor_score"))
_SAVE_TIMES = ("timing_s/save_checkpoint", "timing_s_save_checkpoint")


class Recorder:
    """Steps only go back where the job did. A step logged twice adds only what is new in it."""

    def __init__(self, columns: Mapping[str, str] | None = None) -> None:
        self.keys = KeyMap(columns)
        self.ending = Ending()
        self.checkpoints = LoggedCheckpoints()
        self.format: str | None = None
        self.notices: list[str] = []
        """What the reader had to assume."""
        self.problems: list[str] = []
        """What the trainer itself found wrong with its model."""
        self.records = 0
        """Rows that held training metrics."""
        self.step: int | None = None
        self._given: set[str] = set()
        self._epoch = -math.inf
        self._first_logged = 0.0
        self._offset = 0

    def add(self, row: LogRow) -> Signals | None:
        if number(row.values.get("train_runtime") or row.values.get("train/train_runtime")):
            self.ending.finish()
        found = self.keys.read(row.values)
        logged, epoch = found.pop("step", None), found.pop("epoch", None)
        total = found.pop("total_steps", None)
        if not _VALIDATION.isdisjoint(found):
            _drop_padding(found)
        if not found:
            return None
        training = not _VALIDATION.issuperset(found)
        step = self._place(logged if row.step is None else row.step, epoch, training)
        if step is None:
            return None
        if total is not None:
            (self.ending.finish if step >= total else self.ending.advance)()
        for key in _SAVE_TIMES:
            if key in row.values and (number(row.values[key]) or 0) > 0:
                self.checkpoints.add(step)
        return self._record(step, found, training)

    def add_all(self, rows: Iterable[LogRow]) -> Iterator[Signals]:
        return filter(None, map(self.add, rows))

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def _place(self, logged: float | None, epoch: float | None, training: bool) -> int | None:
        last = self.step
        if logged is None:
            if self.keys.key("step") and last is not None:
                return None if training else last
            if training:
                self.notice("The log gives no steps, so records are counted in their place.")
            return (last or 0) + training
        if not math.isfinite(logged):
            return None
        step = int(logged) + self._offset
        if last is not None and step < last:
            if not training:
                return None
            if epoch is not None and epoch > self._epoch and logged <= self._first_logged:
                self.notice("The log's steps start again at each epoch, so they were added up.")
                self._offset += last + max(1, int(logged)) - step
                step = int(logged) + self._offset
        if self.records == 0:
            self._first_logged = logged
        if epoch is not None:
            self._epoch = epoch
        return step

    def _record(self, step: int, found: dict[str, float], training: bool) -> Signals | None:
        if step == self.step:
            found = {name: value for name, value in found.items() if name not in self._given}
            self.records += training and _VALIDATION.issuperset(self._given)
            self._given.update(found)
        else:
            self.records += training
            self.step, self._given = step, set(found)
        return Signals(step, **found) if found else None  # type: ignore[arg-type]


def _drop_padding(found: dict[str, float]) -> None:
    """A table pads its validation rows with NaN. That is not a loss of NaN."""
    training = [name for name in found if name not in _VALIDATION]
    if all(math.isnan(found[name]) for name in training):
        for name in training:
            del found[name]
