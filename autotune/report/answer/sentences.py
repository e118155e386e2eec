"""What an answer is made of."""

import shlex
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_TONES = {
    "good": ("healthy", "confirmed", "ranked"),
    "bad": ("worse", "unhealthy", "not healthy", "failed", "no winner"),
    "neutral": ("running", "not started"),
}


class Fact(NamedTuple):
    label: str
    text: str


class Bar(NamedTuple):
    """One contender's test score."""

    label: str
    score: float
    interval: tuple[float, float] | None = None
    kind: Literal["start", "other", "unhealthy", "best"] = "other"


class Command(NamedTuple):
    line: str
    purpose: str


@dataclass(frozen=True)
class Answer:
    headline: str
    standing: str
    """A word or two: `confirmed`, `tie`, `unconfirmed`, `no winner`, `running` and so on."""
    facts: list[Fact]
    bars: list[Bar] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)

    @property
    def tone(self) -> str:
        return next((tone for tone, of in _TONES.items() if self.standing in of), "caution")


def command(purpose: str, *arguments: str) -> Command:
    return Command(shlex.join(["autotune", *arguments]), purpose)


def look_commands(path: str) -> list[Command]:
    return [
        command("charts, curves and samples in one file", "report", path),
        command("open it in MLflow", "ui", path),
    ]
