"""A helper process that talks over a pipe, can be ended at any time and never outlives us."""

import contextlib
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO

GONE = (EOFError, ConnectionError)
"""What a connection raises once the process at its other end has ended."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
"""Each asks a run to finish its step and save."""
# A process of its own, since no thread of a child that is stuck in C code gets to run.
_GUARD = "trap '' INT TERM HUP USR1; read _; kill -s KILL -- -$0"


class Child:
    """Runs `module`, which calls `connect`. `stop` also runs when this object is dropped."""

    def __init__(
        self, module: str, env: Mapping[str, str] | None = None, log: IO[bytes] | None = None
    ) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for us alone: the step that is under way still needs the child.
                start_new_session=True,
            )
        # The system closes the guard's input however we die.
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self.process.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _end, self.process, guard, os.getpid())


def connect() -> Connection:
    """The child's end of the pipe."""
    # Slurm signals every process of a job. A handler, unlike SIG_IGN, is not passed on to programs.
    _handle(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: _handle(signal.SIG_DFL))
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    return Connection(descriptor)


def _handle(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def _end(process: "subprocess.Popen[bytes]", guard: "subprocess.Popen[bytes]", owner: int) -> None:
    """End the child's process group, with any program that it started."""
    if os.getpid() == owner:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with guard:
            guard.kill()
        process.wait()
