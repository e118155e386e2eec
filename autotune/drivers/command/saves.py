"""The checkpoints that an outside trainer writes, and the folders that it writes them in."""

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Record

_NAME = re.compile(r"(?:global_?step|checkpoint|ckpt|step|iter)[-_]?(\d{1,12})(?:\.[a-z]+)?")
_DEPTH = 3


class Point(Record):
    """A state that the trainer can be restarted from."""

    step: int
    policy_step: int
    path: str | None = None
    """From the run folder. The starting model has none."""


@dataclass(frozen=True)
class Saves:
    """Each launch has a folder of its own, so that none resumes from or overwrites another's."""

    run: RunFolder

    @property
    def root(self) -> Path:
        return self.run.path / "trainer"

    @property
    def state_path(self) -> Path:
        return self.root / "supervisor.json"

    def new_launch(self) -> tuple[Path, Path]:
        """A folder for its checkpoints, and a file for its output."""
        numbers = [int(log.stem) for log in self.root.glob("*.log") if log.stem.isdecimal()]
        folder = self.root / str(max(numbers, default=0) + 1)
        folder.mkdir(parents=True, exist_ok=True)
        return folder, folder.with_suffix(".log")

    def exists(self, point: Point) -> bool:
        return point.path is None or (self.run.path / point.path).exists()

    def link_model(self, point: Point) -> None:
        if point.path:
            self.run.model_path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # some file systems have no links
                self.run.model_path.symlink_to(point.path)

    def discard(self) -> None:
        """Remove the checkpoints, and keep the logs."""
        if self.run.model_path.is_symlink():
            self.run.model_path.unlink()
        for log in self.root.glob("*.log"):
            shutil.rmtree(log.with_suffix(""), ignore_errors=True)


def checkpoints_in(folder: Path, depth: int = _DEPTH) -> dict[int, Path]:
    """By step: `global_step_20`, `checkpoint-20`, `step_20.pt` and the like."""
    found: dict[int, Path] = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if name := _NAME.fullmatch(entry.name):
                found.setdefault(int(name[1]), Path(entry.path))
            elif depth > 1 and entry.is_dir(follow_symlinks=False):
                found = checkpoints_in(Path(entry.path), depth - 1) | found
    return found


def is_marked_whole(checkpoint: Path, step: int) -> bool:
    """Whether the file that verl or TRL writes last is there."""
    with contextlib.suppress(OSError, ValueError):
        return int((checkpoint.parent / "latest_checkpointed_iteration.txt").read_text()) >= step
    return (checkpoint / "trainer_state.json").is_file()
