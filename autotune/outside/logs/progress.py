"""Reads steps from progress bars, since TRL prints its metrics without one."""

import re
from collections import deque

_BAR = re.compile(r"(?:Train(?:ing)?(?: Progress)?: *)?\d{1,3}%\|[^|]*\| *(\d{1,12})/(\d{1,12}) \[")
_MOST_PENDING = 100_000


class ProgressBar:
    """tqdm blanks its bar before each line that it prints, which marks the steps that were logged.

    In a redirected job the bar (on stderr) can run far ahead of the metrics (on stdout), so the
    marks wait in a queue.
    """

    def __init__(self) -> None:
        self.position = 0
        self.total: int | None = None
        """Known once a bar has proved to be the training loop's."""
        self._newest: tuple[int, int] | None = None
        self._marks: deque[tuple[int, int]] = deque(maxlen=_MOST_PENDING)
        self._previous = ""
        self.step = self._interval = 0
        """Of the last line of training metrics. The interval is 0 while it is in doubt."""
        self._steady = self._buffered = False

    def feed(self, line: str, blank: bool) -> bool:
        """Whether `line` is a bar. `blank` says that it held only spaces."""
        if blank and self._previous == "bar" and self._newest:
            self._marks.append(self._newest)
            self._previous = "blank"
        bar = _BAR.match(line)
        if bar is None:
            return False
        position, total = self._newest = int(bar[1]), int(bar[2])
        if line.startswith("Train"):
            self.total = total
        if total == self.total:
            self.position = position
        if position == 0:
            self._marks.append(self._newest)
        self._previous = "bar"
        return True

    def other_text(self) -> None:
        """A line that held no metrics. If the bar was blanked for it, that marks no step."""
        if self._previous == "blank" and self._marks:
            self._marks.pop()
        self._previous = "text"

    def next_step(self, logging_steps: int) -> int:
        """The step of the next line of training metrics."""
        self._previous = "text"
        step = self._take_mark() or self.step + (self._interval or logging_steps)
        self._steady = step - self.step == (self._interval or logging_steps)
        self._interval, self.step = step - self.step, step
        return step

    def _take_mark(self) -> int | None:
        while self._marks:
            position, total = self._marks.popleft()
            if position == 0 and total == self.total:
                self.step, self._steady = 0, False
            elif (position, total) == (self.step, self.total) and not self._steady:
                # The steps outrun the bar. The last gap is no guide: it may be a resume's leap.
                self._interval = 0
            elif position > self.step and self.total in (None, total):
                self._buffered |= bool(self._marks)
                if self._buffered and self._steady and position > self.step + self._interval:
                    # Part of the bar is lost, and the interval between records never changes.
                    self._marks.appendleft((position, total))
                    return None
                return self._adopt(position, total)
        if self._buffered:
            return None
        if self._newest and self._newest[0] > self.step and self.total in (None, self._newest[1]):
            # A finished bar with no mark may have counted anything, such as files loaded.
            unproved = self.total is None and self._newest[0] == self._newest[1]
            return None if unproved else self._adopt(*self._newest)
        return None

    def _adopt(self, position: int, total: int) -> int:
        self.total = total
        self.position = self._newest[0] if self._newest and self._newest[1] == total else position
        return position
