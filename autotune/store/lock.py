"""Keeps a second process out of a folder that is being written."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.errors import InputError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system drops the lock when its holder dies, so none is ever stale."""
    holder = folder / ".holder"
    lock = FileLock(folder / ".lock", timeout=0.5)  # long enough to outlast `is_locked`
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        who = "another process"
        with suppress(OSError):
            who = holder.read_text() or who
        raise InputError(f"{folder} is in use by {who}; wait, or choose another folder") from None
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from error
    try:
        holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        holder.unlink(missing_ok=True)
        lock.release()


def is_locked(folder: Path) -> bool:
    """Whether a live process is writing to the folder."""
    if not (folder / ".holder").exists():
        return False
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return False  # a read-only copy
