"""The records in a run folder, other than `Signals`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from trainer.interface import Sample

FORMAT = 1

Action = Literal["note", "adjust", "undo", "rollback", "stop"]
Value = bool | int | float | str | list[float] | list[str] | None
"""What a config key can hold, as JSON."""


class Record(BaseModel):
    """Readers ignore fields that they do not know, so adding one needs no new format."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Incident(Record):
    step: int
    rule: str
    action: Action
    message: str
    """A sentence with its numbers: what was seen, what was done, whether it worked."""
    severity: Literal["note", "warning", "alarm"] = "note"
    would: Action | None = None
    """In `observe`, the action that `auto` would have taken."""
    onset_step: int | None = None
    restored_to: int | None = None
    """The `step` after which the restored state was taken."""
    evidence: dict[str, float | None] = {}
    knobs_before: dict[str, Value] = {}
    knobs_after: dict[str, Value] = {}


class SampleSet(Record):
    step: int
    moment: Literal["start", "before_rollback", "end"]
    samples: list[Sample]


class RunResult(Record):
    """How a run ended. Its figures describe the returned model."""

    format: int = FORMAT
    status: Literal["completed", "stopped", "failed"]
    reason: str | None = None
    """Why the run stopped or failed."""
    healthy: bool = False
    problems: list[str] = []
    """Why the returned model is not healthy."""
    kl: float | None = None
    initial_score: float | None = None
    score: float | None = None
    score_error: float | None = None
    initial_test_score: float | None = None
    test_score: float | None = None
    test_score_error: float | None = None
    equal_length_gain: float | None = None
    """With a learned reward, the gain in test score with response length held equal."""
    steps: int = 0
    """Steps taken, undone ones included."""
    returned_step: int | None = None
    """The step whose model was returned; 0 is the starting model."""
    interventions: int = 0
    """Incidents that changed something."""
    settled: dict[str, Value] = {}
    """The run-config keys that the watchdog moved, with the values that it settled on."""
    seconds: float = 0.0
    versions: dict[str, str] = {}
