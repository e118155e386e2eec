"""A helper process that talks over a pipe, can be ended at any time and never outlives us."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO

GONE = (EOFError, ConnectionError)
"""What a connection raises once the process at its other end has ended."""


class Child:
    """Runs `module`, which calls `connect`. `stop` also runs when this object is dropped."""

    def __init__(
        self, module: str, env: Mapping[str, str] | None = None, log: IO[bytes] | None = None
    ) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", module, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for us alone: the step that is under way still needs the child.
                start_new_session=True,
            )
        self.stop = weakref.finalize(self, _end, self.process, os.getpid())


def connect() -> Connection:
    """The child's end of the pipe."""
    descriptor, parent = map(int, sys.argv[1:3])
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_leave_with, args=(parent,), daemon=True).start()
    return Connection(descriptor)


def _leave_with(parent: int) -> None:
    """A busy child would otherwise not notice that its parent was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    """End the child's process group, with any program that it started."""
    if os.getpid() == owner:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
