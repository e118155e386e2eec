"""The snapshots that a run can roll back to."""

import math
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from autotune.store.checkpoints import Checkpoints, write_folder
from autotune.watchdog.config import SnapshotConfig
from trainer.interface import Learner

GB = 1e9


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


class Ladder:
    """Snapshots by the step after which they were taken, in host memory or, if large, on disk."""

    def __init__(
        self, learner: Learner[Any, Any], store: Checkpoints, config: SnapshotConfig
    ) -> None:
        self.every_steps = config.every_steps
        self.pinned = 0
        """A step that is kept beside the others: the best validated one."""
        self._learner = learner
        self._store = store
        self._config = config
        self._held: dict[int, object | None] = {}
        """`None` stands for a snapshot that is only on disk."""

    @property
    def steps(self) -> list[int]:
        return sorted(self._held)

    def offer(self, step: int, step_seconds: float, copy: object | None = None) -> None:
        """Keep the current state if one is due. `copy` is a snapshot of it that already exists."""
        if self._held and step - max(self._held) < self.every_steps:
            return
        began = time.perf_counter()
        self.add(step, copy)
        config = self._config
        if step_seconds and self._learner.snapshot_bytes > config.timed_above_gb * GB:
            share = (time.perf_counter() - began) / step_seconds
            self.every_steps = max(config.every_steps, math.ceil(share / config.max_time_share))

    def add(self, step: int, copy: object | None = None) -> None:
        if step in self._held:
            return
        # Thinning first frees the memory that the new snapshot needs.
        kept = {self.pinned, *thin([*self._held, step], self._config.keep)}
        self._held = {at: held for at, held in self._held.items() if at in kept}
        self._held[step] = self._learner.snapshot() if copy is None else copy
        if (self._config.keep + 1) * self._learner.snapshot_bytes > self._config.memory_gb * GB:
            self.save()
            self._held[step] = None
            self._store.sweep(self._held)

    def restore(self, step: int) -> None:
        held = self._held[step]
        if held is None:
            held = self._learner.load_snapshot(self._store.snapshot_path(step))
        self._learner.restore(held)

    def drop_after(self, step: int) -> None:
        self._held = {at: held for at, held in self._held.items() if at <= step}

    def save(self) -> None:
        """Write the snapshots that are not on disk yet."""
        for step, held in self._held.items():
            path = self._store.snapshot_path(step)
            if not path.exists():
                write_folder(path, partial(self._learner.save, snapshot=held))

    def resume(self, steps: Iterable[int], every_steps: int) -> None:
        self._held = dict.fromkeys(steps)
        self.every_steps = every_steps
