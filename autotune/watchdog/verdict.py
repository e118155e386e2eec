"""What a rule says when it has seen something."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["note", "warning", "alarm"]


@dataclass(frozen=True, slots=True)
class Verdict:
    rule: str
    step: int
    severity: Severity
    """A note is a breach of a fixed threshold, a warning an early sign, an alarm real damage."""
    seen: str
    """What was seen, as a clause with its numbers: "reward fell from 0.61 to 0.08"."""
    evidence: Mapping[str, float] = field(default_factory=dict)
    onset_step: int | None = None
    """The first step of the trouble, where that is earlier than `step`."""
