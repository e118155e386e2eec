"""Turns rows into one record a step, and gathers what else the log says about the job."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from autotune.outside.logs.checkpoints import LoggedCheckpoints
from autotune.outside.logs.ending import Ending
from autotune.outside.logs.keys import KeyMap
from autotune.outside.logs.log_format import LogRow, number
from autotune.outside.logs.settings import PrintedSettings
from autotune.process.redaction import hide
from trainer.errors import InputError
from trainer.signals import Signals

_VALIDATION = ("score", "monitor_score")
_FEWEST_JUMPS, _FEWEST_REPEATS = 5, 8
_SAVE_TIMES = ("timing_s/save_checkpoint", "timing_s_save_checkpoint")


class Recorder:
    """Steps only go back where the job did. A step logged twice adds only what is new in it."""

    def __init__(self, columns: Mapping[str, str] | None = None, run: str | None = None) -> None:
        """`run` says which to read, where a file or folder holds several."""
        self.keys, self._run = KeyMap(columns), run
        self.ending = Ending()
        self.checkpoints = LoggedCheckpoints()
        self.settings = PrintedSettings()
        self.format: str | None = None
        self.notices: list[str] = []
        """What the reader had to assume."""
        self.problems: list[str] = []
        """What the trainer itself found wrong with its model."""
        self.records = 0
        """Rows that held training metrics."""
        self.step: int | None = None
        self.at_last_step = False
        """Whether the newest record said that it is the last, as `100/100` does."""
        self._dropped = self._first_dropped = self._dropped_at_end = 0
        """Lines of metrics that could not be read: how many, the first, and how many came last."""
        self._counted = False
        self._total_epochs = 0.0
        self._jumps = self._repeats = 0
        self._odd_step: float | None = None
        self._reward = math.nan
        self._given: set[str] = set()
        self._epoch = self._named_epoch = -math.inf
        """That of the last record, and the last that was named, perhaps on a line of its own."""
        self._first_logged = 0.0
        self._offset = 0

    def add(self, row: LogRow) -> Signals | None:
        if number(row.values.get("train_runtime") or row.values.get("train/train_runtime")):
            self.ending.finish()
        found = self.keys.read(row.values)
        logged = found.pop("step", None)
        epoch = self._named_epoch = found.pop("epoch", self._named_epoch)
        total = found.pop("total_steps", None)
        self._total_epochs = found.pop("total_epochs", self._total_epochs)
        if "score" in found or "monitor_score" in found:
            _drop_padding(found)
        if not found:
            return None
        training = _trains(found)
        step = self._place(logged if row.step is None else row.step, epoch, training)
        if step is None:
            return None
        self.at_last_step = False
        if "reward" in found:
            self._dropped_at_end = 0
        if total is not None and training:
            more_epochs = self._epoch < self._total_epochs > 0
            self.at_last_step = step - self._offset >= total and not more_epochs
            (self.ending.finish if self.at_last_step else self.ending.advance)()
        for key in _SAVE_TIMES:
            if key in row.values and (number(row.values[key]) or 0) > 0:
                self.checkpoints.add(step)
        return self._record(step, found, training)

    def add_all(self, rows: Iterable[LogRow]) -> Iterator[Signals]:
        return filter(None, map(self.add, rows))

    def drop(self, line: int) -> None:
        self._dropped, self._first_dropped = self._dropped + 1, self._first_dropped or line
        self._dropped_at_end += 1

    def lost_too_much(self) -> bool:
        """Whether what could not be read may hide a fall: the end, or a fifth of the records."""
        lost = self._dropped + self.keys.unreadable.get("reward", (0,))[0]
        return self._dropped_at_end > 1 or 4 * (lost - 1) > self.records

    def choose_run(self, runs: list[str], holder: str) -> str | None:
        """The run that was asked for, or else the first."""
        if (wanted := self._run) is not None and wanted not in runs:
            listed = ", ".join(runs) or "one"
            raise InputError(f"there is no run `{wanted}` in this {holder}. It has: {listed}")
        if wanted is None and len(runs) > 1:
            self.notice(
                f"The {holder} holds {len(runs)} runs, and this is `{runs[0]}`. "
                f"Pick another with --run: {', '.join(runs[1:9])}."
            )
        return wanted or next(iter(runs), None)

    def nonsense_in_steps(self) -> str | None:
        """Why the steps that were read cannot be those of one run."""
        if self._odd_step is not None:
            return f"a step is {self._odd_step:g}, and steps are whole numbers from 0"
        if not self.keys.best.get("step") and self._counted and "step" in self.keys.unreadable:
            return f"a step is `{self.keys.unreadable['step'][1]}`, which is no number"
        # A console may hold many resumes of one job, but a table seldom does.
        shortest_stretch = 20 if self.format in ("csv", "json") else 4
        if self._jumps >= _FEWEST_JUMPS and self._jumps * shortest_stretch > self.records:
            return (
                f"the step goes back {self._jumps} times in {self.records} records, so they are "
                "out of order or belong to several runs"
            )
        if self.records == 1 and self._repeats >= _FEWEST_REPEATS:
            return f"the step is {self.step} in every record"
        return None

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def all_notices(self) -> list[str]:
        notices = self.notices + self.keys.caveats()
        if self._dropped:
            lines = f"{self._dropped:,}, from line {self._first_dropped:,}"
            notices.append(f"Skipped lines that are not valid JSON: {lines}.")
        if self.ending.errors and not self.ending.failure:
            *_, caught = self.ending.errors.values()
            notices.append(
                f"A worker printed an error at line {caught.line:,}, and nothing shows that it "
                f"ended the job: {hide(caught.quote)}"
            )
        return notices

    def _place(self, logged: float | None, epoch: float, training: bool) -> int | None:
        last = self.step
        if logged is None:
            if self.keys.best.get("step") and last is not None:
                return None if training else last
            if training:
                self._counted = True
                self.notice("The log gives no steps, so records are counted in their place.")
            return (last or 0) + training
        if not math.isfinite(logged):
            return None
        if logged % 1 or logged < -1:
            self._odd_step = self._odd_step or logged
        step = int(logged) + self._offset
        if last is not None and step < last:
            if not training:
                return None
            if epoch > self._epoch and logged <= self._first_logged:
                self.notice("The log's steps start again at each epoch, so they were added up.")
                self._offset += last + max(1, int(logged)) - step
                step = int(logged) + self._offset
            else:
                self._jumps += 1
                self.settings.clear()  # The new launch may have had others.
        if self.records == 0:
            self._first_logged = logged
        self._epoch = epoch
        return step

    def _record(self, step: int, found: dict[str, float], training: bool) -> Signals | None:
        if step == self.step:
            if "reward" in self._given and abs(found.get("reward", math.nan) - self._reward) > 0:
                self._repeats += 1
                if self._repeats == _FEWEST_REPEATS:
                    self.notice(
                        "Many steps are logged with several rewards. Each one's first was used."
                    )
            found = {name: value for name, value in found.items() if name not in self._given}
            self.records += training and not _trains(self._given)
            self._given.update(found)
        else:
            self.records += training
            self.step, self._given = step, set(found)
        self._reward = found.get("reward", self._reward)
        return Signals.of_row({"step": step, **found}) if found else None


def _trains(names: Collection[str]) -> bool:
    return "reward" in names or any(not name.startswith(_VALIDATION) for name in names)


def _drop_padding(found: dict[str, float]) -> None:
    """A table pads its validation rows with NaN. That is not a loss of NaN."""
    training = [name for name in found if not name.startswith(_VALIDATION)]
    if all(math.isnan(found[name]) for name in training):
        for name in training:
            del found[name]
