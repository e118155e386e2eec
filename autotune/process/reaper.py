"""Runs a trainer, and ends all its processes when the supervisor asks, or is gone."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import psutil

from trainer.child import STOP_SIGNALS

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05


def reap(supervisor: Connection) -> None:
    """Sends the trainer's exit status once nothing of it is left."""
    command, env, cwd, grace_s = supervisor.recv()
    # This must outlive the supervisor, and Ray kills the children of a worker that ends.
    if os.fork():
        return
    os.setsid()
    if sys.platform == "linux":
        # torchrun and Ray move their workers out of the group. Orphans now stay our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _frame: signals.append(received))
    try:
        trainer = subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True)
    except OSError as error:
        print(f"RuntimeError: cannot start {command[0]}: {error.strerror}")
        supervisor.send(127)
        return
    while trainer.poll() is None and not signals and not supervisor.poll(_POLL_S):
        pass
    _end_all(grace_s)
    supervisor.send(trainer.wait())


def _end_all(grace_s: float) -> None:
    deadline = time.monotonic() + grace_s
    _send(signal.SIGTERM)
    while _alive():
        if time.monotonic() > deadline:
            _send(signal.SIGKILL)
        time.sleep(_POLL_S / 5)


def _send(number: int) -> None:
    for process in _alive():
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _alive() -> list[psutil.Process]:
    alive = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            alive += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return alive
