"""The snapshots that a run can roll back to."""

import math
import shutil
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import psutil

from autotune.run.snapshot_budget import budget_snapshots
from autotune.store.checkpoints import Checkpoints
from autotune.store.ownership import read_list, verified, write_folder
from autotune.watchdog.config import WatchdogConfig
from trainer.footprint import GB

_MOST_TIME, _TIMED_ABOVE_GB = 0.05, 1.0
"""Snapshots are taken less often where they would cost more than this share of the time. Those
under that size ignore the clock, so that their runs repeat exactly."""


class Copyable(Protocol):
    """The part of `Learner` that copies a trainer's state."""

    @property
    def snapshot_bytes(self) -> int: ...
    def snapshot(self, *, weights_only: bool = False) -> Any: ...
    def restore(self, snapshot: Any) -> None: ...
    def save(self, folder: Path, snapshot: Any = None) -> None: ...
    def load_snapshot(self, folder: Path) -> Any: ...


def thin(steps: Iterable[int], keep: int) -> list[int]:
    """At most `keep` of `steps`: the first, the last, and gaps that widen with age between them."""
    kept = sorted(steps)
    while len(kept) > max(keep, 2):
        # Dropping a step leaves a gap, which costs the less the longer ago it ended.
        costs = [
            (kept[i + 1] - kept[i - 1]) / (kept[-1] - kept[i]) for i in range(1, len(kept) - 1)
        ]
        del kept[1 + costs.index(min(costs))]
    return kept


class Snapshots:
    """Snapshots by the step after which they were taken, in host memory or, if large, on disk."""

    def __init__(
        self,
        trainer: Copyable,
        store: Checkpoints,
        config: WatchdogConfig,
        agreed: Callable[[Any], Any] = lambda measured: measured,
    ) -> None:
        """Where several processes run this together, `agreed` gives all of them one's measure of
        room and time, since they must keep the same snapshots."""
        self._trainer, self._store, self._config = trainer, store, config.snapshots
        self._agreed = agreed
        room = agreed((psutil.virtual_memory().available, disk_room(store.path)))
        self._budget = budget_snapshots(trainer.snapshot_bytes, config, *room)
        self.can_undo = self._budget.undo is not None
        self.shortage = self._budget.shortage(config, *room)
        """What has been given up for lack of room, for the user to hear."""
        self.every_steps = config.snapshots.every_steps
        self.pinned = 0
        """A step that is kept beside the others: the best validated one."""
        self._before_update: object | None = None
        self._held: dict[int, object | None] = {}
        """`None` stands for a snapshot that is only on disk."""

    @property
    def restore_points(self) -> list[int]:
        return sorted(self._held)

    def before_update(self, step: int, step_seconds: float, *, guarded: bool) -> None:
        """Copy the state after `step` if the guard may undo the update, and keep it when due."""
        self._before_update = None  # Dropped first, so that its memory can be used again.
        light = self._budget.undo == "weights"
        if guarded and self.can_undo:
            self._before_update = self._trainer.snapshot(weights_only=light)
        if self._held and step - max(self._held) < self.every_steps:
            return
        began = time.perf_counter()
        self.add(step, self._before_update if light == self._budget.weights_only else None)
        config = self._config
        if step_seconds and self._trainer.snapshot_bytes > _TIMED_ABOVE_GB * GB:
            share = self._agreed((time.perf_counter() - began) / step_seconds)
            self.every_steps = max(config.every_steps, math.ceil(share / _MOST_TIME))

    def add(self, step: int, copy: object | None = None) -> None:
        if step in self._held:
            return
        # Thinning first frees the memory that the new snapshot needs.
        kept = {self.pinned, *thin([*self._held, step], self._budget.keep)}
        self._held = {at: held for at, held in self._held.items() if at in kept}
        if copy is None:
            copy = self._trainer.snapshot(weights_only=self._budget.weights_only)
        self._held[step] = copy
        if not self._budget.in_memory:
            self.save()
            self._held[step] = None
            self._store.sweep(self._held)

    def restore(self, step: int) -> None:
        held = self._held[step]
        if held is None:
            held = self._trainer.load_snapshot(verified(self._store.snapshot_path(step)))
        self._trainer.restore(held)

    def go_back(self, step: int, *, undo: bool = False) -> None:
        self._trainer.restore(self._before_update) if undo else self.restore(step)
        self._held = {at: held for at, held in self._held.items() if at <= step}

    def drop_spares(self) -> None:
        self._held = {at: held for at, held in self._held.items() if at in (0, self.pinned)}

    def save(self) -> None:
        """Write the snapshots that are not on disk yet."""
        for step, held in self._held.items():
            path = self._store.snapshot_path(step)
            if held is not None and read_list(path) is None:
                write_folder(path, partial(self._trainer.save, snapshot=held))

    def resume(self, steps: Iterable[int], every_steps: int) -> None:
        self._held = dict.fromkeys(steps)
        self.every_steps = every_steps


def disk_room(folder: Path) -> int:
    """What a resumed run or study has written already is room that it will use again."""
    folder = folder.absolute()
    own = sum(file.stat().st_size for file in folder.rglob("*.safetensors") if file.exists())
    return own + shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
