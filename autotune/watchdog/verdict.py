"""What a rule says when it has seen something."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["note", "warning", "alarm"]
_KL_NOISE = 0.01
"""A KL is never negative, but its estimate from samples may lie this far below zero."""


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

    @property
    def onset(self) -> int:
        return self.step if self.onset_step is None else self.onset_step


def apart(first: float, second: float) -> tuple[str, str]:
    """Two numbers that a clause compares, with as many digits as it takes to tell them apart."""
    pairs = [(f"{first:.{digits}g}", f"{second:.{digits}g}") for digits in range(3, 18)]
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])


def without_noise(kl: float) -> float:
    """A KL to show."""
    return 0.0 if -_KL_NOISE < kl <= 0 else kl
