"""The snapshots that a run can roll back to."""

import math
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from autotune.store.checkpoints import Checkpoints, write_folder
from autotune.watchdog.config import WatchdogConfig

GB = 1e9


class Copyable(Protocol):
    """The part of `Learner` that copies a trainer's state."""

    @property
    def snapshot_bytes(self) -> int: ...
    def snapshot(self) -> Any: ...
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

    def __init__(self, trainer: Copyable, store: Checkpoints, config: WatchdogConfig) -> None:
        self._trainer, self._store, self._config = trainer, store, config.snapshots
        affordable = trainer.snapshot_bytes <= config.guard.max_copy_gb * GB
        self.can_undo = config.guard.form == "undo" or (config.guard.form == "auto" and affordable)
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
        if guarded and self.can_undo:
            self._before_update = self._trainer.snapshot()
        if self._held and step - max(self._held) < self.every_steps:
            return
        began = time.perf_counter()
        self.add(step, self._before_update)
        config = self._config
        if step_seconds and self._trainer.snapshot_bytes > config.timed_above_gb * GB:
            share = (time.perf_counter() - began) / step_seconds
            self.every_steps = max(config.every_steps, math.ceil(share / config.max_time_share))

    def add(self, step: int, copy: object | None = None) -> None:
        if step in self._held:
            return
        # Thinning first frees the memory that the new snapshot needs.
        kept = {self.pinned, *thin([*self._held, step], self._config.keep)}
        self._held = {at: held for at, held in self._held.items() if at in kept}
        self._held[step] = self._trainer.snapshot() if copy is None else copy
        if (self._config.keep + 1) * self._trainer.snapshot_bytes > self._config.memory_gb * GB:
            self.save()
            self._held[step] = None
            self._store.sweep(self._held)

    def restore(self, step: int) -> None:
        held = self._held[step]
        if held is None:
            held = self._trainer.load_snapshot(self._store.snapshot_path(step))
        self._trainer.restore(held)

    def go_back(self, step: int, *, undo: bool = False) -> None:
        self._trainer.restore(self._before_update) if undo else self.restore(step)
        self._held = {at: held for at, held in self._held.items() if at <= step}

    def save(self) -> None:
        """Write the snapshots that are not on disk yet."""
        for step, held in self._held.items():
            path = self._store.snapshot_path(step)
            if not path.exists():
                write_folder(path, partial(self._trainer.save, snapshot=held))

    def resume(self, steps: Iterable[int], every_steps: int) -> None:
        self._held = dict.fromkeys(steps)
        self.every_steps = every_steps
