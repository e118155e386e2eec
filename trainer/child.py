"""Processes that can be ended at any time, and never outlive the one that started them."""

import atexit
import gc
import os
import pkgutil
import signal
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

GONE = (EOFError, ConnectionError)
"""What a connection raises once the process at its other end has ended."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
"""Each asks a run to finish its step and save."""


def upon_death(*command: object) -> Callable[[], None]:
    """Have `command` run once this process dies, even by `kill -9`. The result calls that off."""
    # A shell waits for its input to close, which the system sees to however we die.
    shell = ["/bin/sh", "-c", "trap '' INT TERM HUP USR1; read _; \"$@\"", "sh"]
    waiting = Popen([*shell, *map(str, command)], stdin=PIPE, start_new_session=True)

    def call_off() -> None:
        with waiting:
            waiting.kill()

    return call_off


class Program:
    """`stop` ends it, with all that it has started. So does dropping this object, or our death."""

    def __init__(self, command: Sequence[str], log: IO[bytes] | None, **options: Any) -> None:
        # Ctrl-C is for us alone: the step that is under way may still need the program.
        self.process: Popen[bytes] = Popen(
            command, stdin=DEVNULL, stdout=log, stderr=log, start_new_session=True, **options
        )
        # From outside, since no thread of a program that is stuck in C code gets to run.
        call_off = upon_death("kill", "-s", "KILL", "--", -self.process.pid)
        self.stop = weakref.finalize(self, _end, self.process, call_off, os.getpid())


class Child(Program):
    """Calls `main` in a new Python, with the other end of `connection`."""

    def __init__(
        self,
        main: Callable[[Connection], None],
        env: Mapping[str, str] | None = None,
        log: IO[bytes] | None = None,
    ) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            arguments = [f"{main.__module__}:{main.__name__}", str(theirs.fileno())]
            command = [sys.executable, "-Pum", __name__, *arguments]
            super().__init__(command, log, env=env, pass_fds=[theirs.fileno()])


def _end(process: Popen[bytes], call_off: Callable[[], None], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        call_off()
        process.wait()


@cache
def collect_seldom() -> None:
    """For our own processes. Full collections over torch's imports take a quarter of a start."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def outlast_stop_signals() -> None:
    """Slurm signals every process of a job. A handler, unlike SIG_IGN, is not passed on."""
    _handle(lambda *_: None)


def _handle(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


if __name__ == "__main__":
    collect_seldom()
    outlast_stop_signals()
    os.register_at_fork(after_in_child=lambda: _handle(signal.SIG_DFL))
    os.set_inheritable(descriptor := int(sys.argv[2]), False)
    with suppress(*GONE):
        pkgutil.resolve_name(sys.argv[1])(Connection(descriptor))
