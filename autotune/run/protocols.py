"""What a run offers to its callers, and what the supervisor needs from each kind of trainer.

| Trainer    | `Tunable`     | `Restorer`  | `Judge`       |
|------------|---------------|-------------|---------------|
| ours       | the learner   | `Snapshots` | `Validator`   |
| `trl/`     | `TrlControls` | `Snapshots` | `LoggedCurve` |
| `command/` | `Restarts`    | `Restarts`  | `LoggedCurve` |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from autotune.store.run_records import Outcome, RunResult
from trainer.interface import Sample
from trainer.knobs import Knobs
from trainer.signals import Signals


class Run(Protocol):
    """A run in progress. Opening one on a folder that holds a checkpoint resumes it."""

    @property
    def total_steps(self) -> int: ...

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


@dataclass
class RunState:
    step: int = 0
    weights_step: int = 0
    """The step that made the current weights."""
    outcome: Outcome = "completed"
    reason: str | None = None
    """Set once the run is to end early."""
    onset_step: int | None = None
    """Where the trouble that stopped it began."""


class Tunable(Protocol):
    @property
    def knobs(self) -> Knobs: ...

    def set_knobs(self, knobs: Knobs) -> None: ...


class Restorer(Protocol):
    @property
    def restore_points(self) -> Sequence[int]:
        """The steps after which a state is held."""

    def go_back(self, step: int, *, undo: bool = False) -> None:
        """Return to the state after `step`: a restore point, or that before the last update."""


class Judge(Protocol):
    def samples(self, step: int) -> Sequence[Sample]:
        """The current policy's responses to held-out prompts, where they can be seen."""

    def rewind(self, step: int, point: int) -> None:
        """Take in that, during `step`, the policy went back to the one after `point`."""

    def choose(self, state: RunState) -> tuple[int, str] | None:
        """If the last policy will not do: go back to a better one, and give its step and why."""

    def assess(self, state: RunState) -> RunResult:
        """The result's fields about the current policy."""
