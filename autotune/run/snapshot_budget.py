"""How much of a run's state can be kept, for undo and rollback, in the room that there is."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Literal

from autotune.watchdog.config import WatchdogConfig
from trainer.footprint import GB

# The state is the trained weights and two moments of the same size.
_STATE_PER_WEIGHTS = 3
# A checkpoint is deleted only once the next one is whole.
_CHECKPOINTS = 2


@dataclass(frozen=True)
class SnapshotBudget:
    undo: Literal["state", "weights"] | None
    """What is copied before each step."""
    keep: int
    """Snapshots to roll back to, beside that of the best validated policy."""
    weights_only: bool
    """Those snapshots leave out the optimizer's moments."""
    in_memory: bool
    host_bytes: int
    disk_bytes: int
    """At the most, with the checkpoints."""
    fits: bool

    def shortage(self, config: WatchdogConfig, host_bytes: float, disk_bytes: float) -> str | None:
        if not self.fits:
            return (
                f"Snapshots and checkpoints need up to {self.host_bytes / GB:.3g} GB of memory and "
                f"{self.disk_bytes / GB:.3g} GB of disk, but {host_bytes / GB:.3g} and "
                f"{disk_bytes / GB:.3g} GB are free, so the run may fail. LoRA needs far less"
            )
        if self.weights_only or self.keep < config.snapshots.keep:
            light = ", without the optimizer's moments," if self.weights_only else ""
            return f"The disk has room for only {self.keep} snapshots{light} to roll back to"
        return None


def budget_snapshots(
    state_bytes: int,
    config: WatchdogConfig,
    host_bytes: float = math.inf,
    disk_bytes: float = math.inf,
    steps: int | None = None,
) -> SnapshotBudget:
    """The most that the config asks for and that fits; or, if nothing fits, the least."""
    weights_bytes = state_bytes // _STATE_PER_WEIGHTS
    acts = config.mode in ("auto", "table")
    taken = steps // config.snapshots.every_steps if steps else config.snapshots.keep
    for weights_only, keep in product((False, True), range(config.snapshots.keep, 1, -1)):
        kept = acts * (min(keep, taken) + 1) * (weights_bytes if weights_only else state_bytes)
        # The last checkpoint's snapshots stay on disk until the next, beside the newer ones.
        on_disk = 2 * kept + _CHECKPOINTS * state_bytes
        if on_disk <= disk_bytes:
            break

    # What is written to disk, or read from it, passes through the host whole.
    on_host = state_bytes
    undo: Literal["state", "weights"] | None = None
    if config.mode == "auto" and config.guard.form in ("auto", "undo"):
        whole = state_bytes <= min(config.guard.max_copy_gb * GB, host_bytes - on_host)
        undo = "state" if whole else "weights"
        on_host += state_bytes if whole else weights_bytes
    in_memory = kept <= min(config.snapshots.memory_gb * GB, host_bytes - on_host)
    on_host += kept * in_memory
    fits = on_host <= host_bytes and on_disk <= disk_bytes
    return SnapshotBudget(undo, keep, weights_only, in_memory, on_host, on_disk, fits)
