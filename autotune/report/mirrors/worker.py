"""The process that writes to the trackers."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from autotune.report.mirrors import FINISH, sole_writer
from autotune.report.overview import Folder, Overview, read_overview
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from autotune.telemetry import switch_off_telemetry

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


def follow(folder: Folder, tracking: Sequence[str], finish: threading.Event) -> bool:
    """Mirror the folder until told to finish. Returns whether every tracker ended level."""
    mirrors: dict[str, Mirror] = {}
    pause_s = 0.5
    while True:
        last = finish.wait(pause_s)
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


def _listen(finish: threading.Event) -> None:
    if os.read(0, len(FINISH)) == FINISH:
        finish.set()
        os.read(0, 1)
    # The pipe has closed, so the run is gone. Stop at once: it may be starting again.
    os._exit(1)


def main() -> None:
    kind, path, *tracking = sys.argv[1:]
    folder = (StudyFolder if kind == StudyFolder.__name__ else RunFolder)(Path(path))
    switch_off_telemetry()
    finish = threading.Event()
    threading.Thread(target=_listen, args=(finish,), daemon=True).start()
    with sole_writer(folder):
        level = follow(folder, tracking, finish)
    sys.stdout.flush()
    # The run is waiting, and unloading MLflow takes about a second.
    os._exit(0 if level else 1)


if __name__ == "__main__":
    main()
