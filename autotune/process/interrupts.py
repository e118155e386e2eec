"""Turns a signal into a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trainer.child import STOP_SIGNALS


class Interrupted(KeyboardInterrupt):
    """Work was stopped by a signal, and running the same command again resumes it."""

    def __init__(self, number: int, cause: str | None = None) -> None:
        super().__init__(cause or signal.Signals(number).name)
        self.exit_code = 130 if number == signal.SIGINT else 143


@dataclass
class StopRequest:
    signal: int | None = None


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Note the first signal instead of dying of it. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, _frame: object) -> None:
        if request.signal and number == signal.SIGINT:
            raise Interrupted(number)
        request.signal = request.signal or number

    # Only the main thread may set handlers.
    numbers = {*STOP_SIGNALS} if threading.current_thread() is threading.main_thread() else set()
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # as under `nohup`
        numbers.discard(signal.SIGHUP)
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
