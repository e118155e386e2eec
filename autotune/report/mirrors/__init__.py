"""Trackers as mirrors of the folder.

A child process reads the folder and writes to the trackers. It is their only writer, and whatever
happens to it, such as a tracker that hangs, the run goes on and the folder stays complete.
"""

import importlib.util
import os
import pkgutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from autotune.process.redaction import file_mode
from autotune.process.telemetry import switch_off_telemetry
from autotune.report.overview import Folder, read_overview
from autotune.report.quiet import say
from autotune.store.ownership import claim
from trainer.child import GONE, Child

_MIRRORS = {"mlflow": "to_mlflow:MlflowMirror", "wandb": "to_wandb:WandbMirror"}
_FIRST_POLL_S, _POLL_S = 0.5, 10
_FINISH_S, _FINISH_REMOTE_S, _INTERRUPTED_S = 300, 60, 2
_SILENT_S = 10


def log_path(folder: Folder) -> Path:
    return folder.path / "mirror.log"


def chosen_tracking_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def sole_writer(folder: Folder, timeout_s: float = -1) -> BaseFileLock:
    return FileLock(folder.path / ".mirror.lock", timeout=timeout_s)


@contextmanager
def mirroring(folder: Folder, tracking: Sequence[str]) -> Iterator[None]:
    """Keep the trackers up with the folder during the block, and bring them level at its end."""
    if "wandb" in tracking and importlib.util.find_spec("wandb") is None:
        say("note: nothing is sent to W&B, because it is not installed: pip install wandb")
        tracking = [name for name in tracking if name != "wandb"]
    if not tracking:
        yield
        return
    if "wandb" in tracking:
        claim(folder, ["wandb"])
    folder.path.mkdir(parents=True, exist_ok=True)
    log_path(folder).touch(file_mode())
    with log_path(folder).open("ab") as log:
        child = Child(_follow, log=log)
    child.connection.send((type(folder)(folder.path.absolute()), list(tracking)))
    patience_s = _FINISH_REMOTE_S if chosen_tracking_uri() or "wandb" in tracking else _FINISH_S
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        patience_s = _INTERRUPTED_S  # The user, or a scheduler, is waiting.
        raise
    finally:
        if not _finish(child, patience_s) and patience_s != _INTERRUPTED_S:
            say(
                f"note: the mirror to {', '.join(tracking)} is behind (see {log_path(folder)}). "
                "Nothing is lost, and running this command again catches up."
            )


def _finish(child: Child, patience_s: float) -> bool:
    """Whether every tracker is level."""
    try:
        with suppress(*GONE):
            child.connection.send("finish")
            if patience_s > _SILENT_S and not child.connection.poll(_SILENT_S):
                say("Waiting for the tracker to catch up. Ctrl-C here loses nothing.")
            return bool(child.connection.poll(patience_s) and child.connection.recv())
        return False
    finally:
        child.stop()


def _follow(parent: Connection) -> None:
    folder, tracking = parent.recv()
    switch_off_telemetry()
    mirrors: dict[str, Any] = {}
    last, pause_s = False, _FIRST_POLL_S
    with sole_writer(folder):
        while not last:
            last, pause_s = parent.poll(pause_s), _POLL_S
            for name in tracking if folder.exists() else ():
                try:
                    kind = pkgutil.resolve_name(f"{__name__}.{_MIRRORS[name]}")
                    # After an error, what a mirror remembers may be wrong, so it is opened afresh.
                    mirror = mirrors.pop(name, None) or kind(folder)
                    mirror.sync(read_overview(folder), last=last)
                    mirrors[name] = mirror
                except Exception:
                    traceback.print_exc(limit=-2, chain=False)
    parent.recv()
    parent.send(mirrors.keys() == {*tracking} or not folder.exists())
