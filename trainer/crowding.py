"""Keeps OpenMP's threads from spinning while other work wants their cores.

A step has thousands of short waits between threads. On free cores, spinning through them makes it
a quarter faster than sleeping. Beside other work, a thread spends its whole turn waiting for one
that has none, and the step takes several times as long.

GNU OpenMP reads its spin count only once. But it all but stops spinning while it has more threads
than CPUs, so idle threads are the switch. Unlike a change of the thread count, they change no sum.
"""

import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import torch

_POLL_S = 0.1
# Threads that queue for this share of the time, all together, are crowded.
_CROWDED_SHARE = 0.25
# Enough numbers for PyTorch to start a team of threads.
_TEAM_WORK = 1 << 17
_TASKS = Path("/proc/self/task")


class CrowdingWatch:
    """Watches from a thread of its own. `stop` also runs when this object is dropped."""

    def __init__(self) -> None:
        stopped = threading.Event()
        self.stop = weakref.finalize(self, stopped.set)
        chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
        if torch.get_num_threads() > 1 and _TASKS.is_dir() and not chosen:
            threading.Thread(target=_watch, args=(stopped,), name="crowding", daemon=True).start()


def _watch(stopped: threading.Event) -> None:
    release, before = None, _queued_seconds()
    while not stopped.wait(_POLL_S):
        now = _queued_seconds()
        queued = sum(seconds - before.get(task, seconds) for task, seconds in now.items())
        # A kernel that does not count is taken to be crowded, as that mistake costs less.
        crowded = queued > _CROWDED_SHARE * _POLL_S or not any(now.values())
        before = now
        if crowded and not release:
            release = _add_idle_threads()
        elif release and not crowded:
            release.set()
            release = None
    if release:
        release.set()


def _queued_seconds() -> dict[str, float]:
    """How long each of our threads has been ready to run, but without a core."""
    queued = {}
    for task in os.listdir(_TASKS):
        with suppress(OSError):
            queued[task] = int((_TASKS / task / "schedstat").read_bytes().split()[1]) / 1e9
    return queued


def _add_idle_threads() -> threading.Event:
    """They end when the event is set, since a team lives as long as the thread that leads it."""
    release, helpers = threading.Event(), max(torch.get_num_threads() - 1, 1)

    def lead() -> None:
        torch.ones(_TEAM_WORK)
        release.wait()

    # The trainer's own team is one more.
    for _ in range(max((len(os.sched_getaffinity(0)) - 1) // helpers, 1)):
        threading.Thread(target=lead, name="idle team", daemon=True).start()
    return release
