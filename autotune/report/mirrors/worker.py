"""The process that writes to the trackers."""

import os
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Protocol

from autotune.process.telemetry import switch_off_telemetry
from autotune.report.mirrors import sole_writer
from autotune.report.overview import Folder, Overview, read_overview
from trainer.child import connect

_POLL_S = 5
_CPU_SHARE = 0.02
_LONGEST_PAUSE_S = 60


class Mirror(Protocol):
    def sync(self, overview: Overview, *, last: bool) -> None:
        """Send whatever the tracker lacks. `last` is the final call of this process."""


def _open(name: str, folder: Folder) -> Mirror:
    if name == "wandb":
        from autotune.report.mirrors.to_wandb import WandbMirror

        return WandbMirror(folder)
    from autotune.report.mirrors.to_mlflow import MlflowMirror

    return MlflowMirror(folder)


def follow(folder: Folder, tracking: Sequence[str], finish: Connection) -> bool:
    """Mirror the folder until told to finish. Returns whether every tracker ended level."""
    mirrors: dict[str, Mirror] = {}
    pause_s = 0.5
    while True:
        last = finish.poll(pause_s)
        opened, started = bool(mirrors), time.process_time()
        level = [_sync(folder, name, mirrors, last) for name in tracking]
        if last:
            return all(level)
        cost_s = time.process_time() - started if opened else 0.0
        pause_s = cost_s / _CPU_SHARE if all(level) else pause_s * 2
        pause_s = min(max(pause_s, _POLL_S), _LONGEST_PAUSE_S)


def _sync(folder: Folder, name: str, mirrors: dict[str, Mirror], last: bool) -> bool:
    try:
        if folder.exists():
            if name not in mirrors:
                mirrors[name] = _open(name, folder)
            mirrors[name].sync(read_overview(folder), last=last)
    except Exception:
        traceback.print_exc(limit=-2, chain=False)
        # What it remembers of the tracker may now be wrong, so it is opened afresh.
        mirrors.pop(name, None)
        return False
    return True


def main() -> None:
    connection = connect()
    folder, tracking = connection.recv()
    switch_off_telemetry()
    with sole_writer(folder):
        level = follow(folder, tracking, connection)
    sys.stdout.flush()
    # The run is waiting, and unloading MLflow takes about a second.
    os._exit(0 if level else 1)


if __name__ == "__main__":
    main()
