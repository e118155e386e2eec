"""The checkpoints that an outside trainer writes, and the folders that it writes them in."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Record
from trainer.knobs import Knobs

_NAME = re.compile(r"(?:global_?step|checkpoint|ckpt|step|iter)[-_]?(\d{1,12})(?:\.[a-z]+)?")
_DEPTH = 3


class RestartPoint(Record):
    """A state that the trainer can be restarted from."""

    step: int
    policy_step: int
    path: str | None = None
    """From the run folder. The starting model has none."""
    decay: float = 1.0
    """The share of the learning rate that its schedule had left by then."""


class Restarts:
    """What the next launch starts from: one of the trainer's checkpoints, and the knobs.

    Each launch has a folder of its own, so that none resumes from or overwrites another's.
    """

    def __init__(self, run: RunFolder, knobs: Knobs, *, from_start: bool) -> None:
        self.run, self.knobs, self.from_start = run, knobs, from_start
        self.root = run.path / "trainer"
        self.points = [RestartPoint(step=0, policy_step=0)]
        """The checkpoints that led to the current weights, oldest first."""

    @property
    def restore_points(self) -> list[int]:
        return [p.step for p in self.points if (self.exists(p) if p.path else self.from_start)]

    def go_back(self, step: int, *, undo: bool = False) -> None:
        self.points = [point for point in self.points if point.step <= step]

    def set_knobs(self, knobs: Knobs) -> None:
        self.knobs = knobs

    def new_launch(self) -> tuple[Path, Path]:
        """A folder for its checkpoints, and a file for its output."""
        numbers = [int(log.stem) for log in self.root.glob("*.log") if log.stem.isdecimal()]
        folder = self.root / str(max(numbers, default=0) + 1)
        folder.mkdir(parents=True, exist_ok=True)
        return folder, folder.with_suffix(".log")

    def exists(self, point: RestartPoint) -> bool:
        return point.path is None or _is_intact(self.run.path / point.path)

    def link_model(self, step: int) -> dict[str, float | None]:
        """Link to the checkpoint that holds the weights of `step`, if there is one."""
        point = self.points[-1]
        if point.path and point.step >= step and self.exists(point):
            self.run.model_path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # some file systems have no links
                self.run.model_path.symlink_to(point.path)
        return {}


def discard_checkpoints(run: RunFolder) -> None:
    """Delete whatever an outside trainer saved in `run`, but not its logs."""
    if run.model_path.is_symlink():
        run.model_path.unlink()
    for log in run.path.glob("trainer/*.log"):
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


def _is_intact(checkpoint: Path) -> bool:
    """verl deletes an old checkpoint's `actor` or `critic`, and leaves the folder and `data.pt`."""
    if not checkpoint.is_dir():
        return checkpoint.exists()
    try:
        held = {one.name for one in checkpoint.iterdir() if one.is_file() or any(one.iterdir())}
    except OSError:
        return False
    if "data.pt" not in held:
        return bool(held)
    has_critic = any(checkpoint.parent.glob("*/critic"))
    return "actor" in held and ("critic" in held or not has_critic)


def is_marked_whole(checkpoint: Path, step: int) -> bool:
    """Whether the file that verl or TRL writes last is there."""
    with contextlib.suppress(OSError, ValueError):
        return int((checkpoint.parent / "latest_checkpointed_iteration.txt").read_text()) >= step
    return (checkpoint / "trainer_state.json").is_file()
