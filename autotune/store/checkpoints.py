"""A run's checkpoint, and the snapshots that it refers to.

`checkpoint/state.json` names the one checkpoint that counts. It is written last, so whatever a
crash leaves half written is never read, and the next save or resume sweeps it away.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from autotune.store import files
from autotune.store.ownership import Writer, remove_folder, verified, write_folder
from autotune.store.run_records import FORMAT, Record
from trainer.interface import Evaluation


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
        """Refuses one whose files have changed. A spare snapshot that is gone is left out."""
        checkpoint = self._state()
        if checkpoint is None:
            return None
        needed = (0, checkpoint.best.step)
        kept = [s for s in checkpoint.snapshots if s in needed or self.snapshot_path(s).exists()]
        checkpoint = checkpoint.model_copy(update={"snapshots": kept})
        spare = {self.snapshot_path(step) for step in kept if step not in needed}
        for path in self._folders(checkpoint):
            again = f"{self.path} to start again"
            remedy = f"{path} to go on without it" if path in spare else again
            verified(path, f", or remove {remedy}")
        return checkpoint

    def trainer_path(self, checkpoint: Checkpoint) -> Path:
        return self.path / f"trainer-{checkpoint.serial}"

    def snapshot_path(self, step: int) -> Path:
        return self.path / f"snapshot-{step}"

    def write(self, checkpoint: Checkpoint, write_trainer: Writer) -> None:
        write_folder(self.trainer_path(checkpoint), write_trainer)
        self.replace_state(checkpoint)
        self.sweep()

    def sweep(self, snapshots: Collection[int] = ()) -> None:
        """Remove all that we saved but the checkpoint, its snapshots and `snapshots`."""
        wanted = set(map(self.snapshot_path, snapshots))
        if checkpoint := self._state():
            wanted.update(self._folders(checkpoint))
        saved = {*self.path.glob("trainer-[0-9]*"), *self.path.glob("snapshot-[0-9]*")}
        for path in saved - wanted:
            remove_folder(path, unlisted=("trainer.json", "shard-*-of-*.safetensors"))
        for draft in (*self.path.glob(".*.partial"), *self.path.glob(".state.json.*")):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()

    def copy_to(self, target: "Checkpoints") -> bool:
        """Replace `target`'s checkpoint with this one. False, and no change, if there is none."""
        checkpoint = self.read()
        if checkpoint is None:
            return False
        target.remove()
        for path in self._folders(checkpoint):
            copy = partial(shutil.copytree, path, copy_function=_link_or_copy, dirs_exist_ok=True)
            write_folder(target.path / path.name, copy)
        target.replace_state(checkpoint)
        return True

    def replace_state(self, checkpoint: Checkpoint) -> None:
        files.write_record(self._state_path, checkpoint)

    def remove(self, snapshots: Collection[int] = ()) -> None:
        """All but `snapshots`."""
        self._state_path.unlink(missing_ok=True)
        self.sweep(snapshots)
        with suppress(OSError):
            self.path.rmdir()

    def _state(self) -> Checkpoint | None:
        return files.read_record(self._state_path, Checkpoint)

    def _folders(self, checkpoint: Checkpoint) -> list[Path]:
        return [self.trainer_path(checkpoint), *map(self.snapshot_path, checkpoint.snapshots)]


def _link_or_copy(source: str, target: str) -> None:
    """Saved files are never changed in place, so two runs can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
