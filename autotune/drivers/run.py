"""A run in progress, as `train` and a sweep's trials see it."""

from typing import Protocol

from autotune.store.run_records import RunResult
from trainer.signals import Signals


class Run(Protocol):
    """Opening a run on a folder that holds a checkpoint resumes it."""

    @property
    def total_steps(self) -> int: ...

    @property
    def state_bytes(self) -> int:
        """The size of one copy of the trainable state; 0 where it is not ours to save."""

    def advance(self) -> Signals | None:
        """Take one guarded step and record it. `None` once there is no step left to take."""

    def checkpoint(self) -> None:
        """Save now, so that a later process goes on from here."""

    def finish(self, pruned: str | None = None) -> RunResult:
        """Choose the returned model, evaluate it and write the result.

        `pruned` is the reason for ending early. Such a run is neither tested nor kept.
        """

    def close(self) -> None:
        """Release processes and memory. The folder stays resumable."""
