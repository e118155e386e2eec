"""A run's checkpoint, and the snapshots that it refers to.

`checkpoint/state.json` names the one checkpoint that counts. It is written last, so whatever a
crash leaves half written is never read, and the next save or resume sweeps it away.
"""

import os
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from autotune.store import files
from autotune.store.run_records import FORMAT, Record
from trainer.interface import Evaluation

Writer = Callable[[Path], None]


class Validated(Record):
    """The policy after `step`, on the validation prompts."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    step: int
    evaluation: Evaluation


class Checkpoint(Record):
    """All that a run needs, besides the trainer's own files, to go on exactly."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    step: int
    weights_step: int
    serial: int
    """Counts saves, so that none overwrites the files of the one before."""
    seconds: float
    stop_reason: str | None
    pilot: dict[str, Any]
    snapshots: list[int]
    snapshot_every_steps: int
    initial: Evaluation
    initial_test: Evaluation
    best: Validated


@dataclass(frozen=True)
class Checkpoints:
    path: Path

    _state_path = files.Entry("state.json")

    def read(self) -> Checkpoint | None:
        return files.read_record(self._state_path, Checkpoint)

    def trainer_path(self, checkpoint: Checkpoint) -> Path:
        return self.path / f"trainer-{checkpoint.serial}"

    def snapshot_path(self, step: int) -> Path:
        return self.path / f"snapshot-{step}"

    def write(self, checkpoint: Checkpoint, write_trainer: Writer) -> None:
        write_folder(self.trainer_path(checkpoint), write_trainer)
        files.write_record(self._state_path, checkpoint)
        self.sweep()

    def sweep(self, snapshots: Collection[int] = ()) -> None:
        """Remove all but the checkpoint, its snapshots and `snapshots`."""
        wanted = {self._state_path, *map(self.snapshot_path, snapshots)}
        if checkpoint := self.read():
            wanted |= {
                self.trainer_path(checkpoint),
                *map(self.snapshot_path, checkpoint.snapshots),
            }
        for path in set(self.path.glob("*")) - wanted:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def copy_to(self, target: "Checkpoints") -> bool:
        """Replace `target`'s checkpoint with this one. False, and no change, if there is none."""
        checkpoint = self.read()
        if checkpoint is None:
            return False
        write_folder(target.path, partial(self._copy, checkpoint))
        return True

    def remove(self) -> None:
        self._state_path.unlink(missing_ok=True)
        shutil.rmtree(self.path, ignore_errors=True)

    def _copy(self, checkpoint: Checkpoint, folder: Path) -> None:
        for path in (self.trainer_path(checkpoint), *map(self.snapshot_path, checkpoint.snapshots)):
            shutil.copytree(path, folder / path.name, copy_function=_link_or_copy)
        files.write_record(folder / self._state_path.name, checkpoint)


def write_folder(path: Path, write: Writer) -> None:
    """Let `write` fill a folder that appears at `path` whole, and on the disk, or not at all."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        write(draft)
        for file in draft.rglob("*"):
            sync(file)
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _link_or_copy(source: str, target: str) -> None:
    """Saved files are never changed in place, so two runs can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
