"""Ends what a local Ray leaves behind, however its owner died.

Each Ray that we start has a scratch folder. Its processes carry that folder's name in their
environment, and no process without that mark is ever touched.
Run as a program, this module clears the folder of an owner that has died.
"""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from trainer.child import upon_death

MARK = "AUTOTUNE_RAY_SCRATCH"
# Ray's sockets lie 64 bytes below the scratch folder, and a socket's path holds 107.
_MAX_PARENT_BYTES = 22


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new scratch folder, cleared on the way out, or by a janitor if this process is killed."""
    parent = Path(tempfile.gettempdir())
    if len(bytes(parent)) > _MAX_PARENT_BYTES:
        parent = Path("/tmp")
    folder = Path(tempfile.mkdtemp(prefix="autotune-", dir=parent))
    call_off = upon_death(sys.executable, "-Pm", __name__, folder)
    try:
        yield folder
    finally:
        _clear(folder)
        call_off()


def marked_processes(folder: Path) -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(MARK) == str(folder)
    ]


def _clear(folder: Path) -> None:
    # A process may start another just before it is killed, so look again.
    for _ in range(20):
        processes = marked_processes(folder)
        if not processes:
            break
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clear(Path(sys.argv[1]))
