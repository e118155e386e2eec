"""A program that runs a trainer, and ends all its processes when the supervisor goes.

The supervisor holds the other end of our standard input, which the system closes even after
`kill -9`. We write the trainer's exit status to standard output once nothing of it is left. The
trainer writes to our standard error, which is its log.

Usage: reaper.py GRACE_SECONDS PROGRAM [ARGUMENT...]
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05


def main(grace_s: float, command: list[str]) -> None:
    # Ray kills the children of a worker that ends, which would leave the trainer unguarded.
    if os.fork():
        return
    if sys.platform == "linux":
        # torchrun and Ray move their workers out of the group. Orphans now stay our children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda received, _frame: signals.append(received))
    try:
        trainer = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
        )
    except OSError as error:
        print(f"RuntimeError: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        _report(127)
        return
    while trainer.poll() is None and not signals:
        if select.select([sys.stdin], [], [], _POLL_S)[0]:
            break
    _end_all(trainer, grace_s)
    _report(trainer.wait())


def _end_all(trainer: "subprocess.Popen[bytes]", grace_s: float) -> None:
    deadline = time.monotonic() + grace_s
    _send(trainer.pid, signal.SIGTERM)
    while _alive():
        if time.monotonic() > deadline:
            _send(trainer.pid, signal.SIGKILL)
        time.sleep(_POLL_S / 5)


def _send(group: int, number: int) -> None:
    strays = []
    for process in _alive():
        with contextlib.suppress(OSError):
            strays += [process.pid] if os.getpgid(process.pid) != group else []
    for target in (-group, *strays):
        with contextlib.suppress(OSError):
            os.kill(target, number)


def _alive() -> list[psutil.Process]:
    alive = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            alive += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return alive


def _report(status: int) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), f"{status}\n".encode())


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
