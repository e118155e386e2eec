"""Trackers as mirrors of the folder.

A child process reads the folder and writes to the trackers. It is their only writer, and whatever
happens to it, such as a tracker that hangs, the run goes on and the folder stays complete.
"""

import importlib.util
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from autotune.process.redaction import file_mode
from autotune.report.overview import Folder
from autotune.report.quiet import say
from autotune.store.ownership import claim
from trainer.child import Child

_FINISH_S = 300
_FINISH_REMOTE_S = 60
_INTERRUPTED_S = 2
_SILENT_S = 10


def database_path(folder: Folder) -> Path:
    return folder.path / "mlflow.db"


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
    if "wandb" in tracking:
        claim(folder, ["wandb"])
    try:
        process = _start(folder, tracking) if tracking else None
    except OSError as error:
        say(f"note: nothing is sent to {', '.join(tracking)}: {error}")
        process = None
    if process is None:
        yield
        return
    try:
        yield
    except Exception:
        _finish(process, _patience_s(tracking))
        raise
    except BaseException:
        # The user, or a scheduler, is waiting. The next start catches up.
        _finish(process, _INTERRUPTED_S)
        raise
    else:
        if not _finish(process, _patience_s(tracking)):
            say(
                f"note: the mirror to {', '.join(tracking)} is behind (see {log_path(folder)}). "
                "The folder is complete, and running this command again catches up."
            )


def _patience_s(tracking: Sequence[str]) -> float:
    return _FINISH_REMOTE_S if chosen_tracking_uri() or "wandb" in tracking else _FINISH_S


def _start(folder: Folder, tracking: Sequence[str]) -> Child:
    folder.path.mkdir(parents=True, exist_ok=True)
    log_path(folder).touch(file_mode())
    with log_path(folder).open("ab") as log:
        child = Child(f"{__name__}.worker", log=log)
    child.connection.send((type(folder)(folder.path.absolute()), list(tracking)))
    return child


def _finish(child: Child, patience_s: float) -> bool:
    try:
        with suppress(OSError):
            child.connection.send("finish")
        if patience_s > _SILENT_S:
            with suppress(subprocess.TimeoutExpired):
                return child.process.wait(_SILENT_S) == 0
            say("Waiting for the tracker to catch up. Ctrl-C here loses nothing.")
        return child.process.wait(patience_s) == 0
    except subprocess.TimeoutExpired:
        return False
    finally:
        child.stop()
