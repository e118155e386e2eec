"""A reward: a weighted sum of scorers, which turns every failure into a named NaN."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trainer.data.examples import Example

_LARGEST = 1e18
"""The square of anything larger is infinite in float32."""
_SHOWN_CHARS, _QUOTED_CHARS = 120, 400


@dataclass(frozen=True, slots=True)
class Unscored:
    """Why a scorer has no number for a response."""

    reason: str


class Scorer(Protocol):
    def __call__(
        self, prompts: Sequence[Example], responses: Sequence[str]
    ) -> Sequence[float | Unscored]: ...

    def shown(self, prompt: Example, response: str) -> str:
        """What it reads for this response, as one line for the user."""


@dataclass(frozen=True, slots=True)
class Failure:
    """A response that could not be scored. Its `str` is one line for the user."""

    row: int
    scorer: str
    reason: str
    origin: str
    prompt: str
    response: str

    def __str__(self) -> str:
        sample = f"prompt {shorten(self.prompt)!r}, response {shorten(self.response)!r}"
        return f"{self.scorer} {self.reason} on {self.origin} ({sample})"


@dataclass(frozen=True, slots=True)
class Scores:
    values: tuple[float, ...]
    """One for each response: finite, or NaN where it failed."""
    failures: tuple[Failure, ...]


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    scorer: Scorer
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class Reward:
    parts: tuple[Part, ...]

    def score(self, prompts: Sequence[Example], responses: Sequence[str]) -> Scores:
        """Score each response against the prompt in the same position."""
        values = [0.0] * len(responses)
        failures: dict[int, Failure] = {}
        for part in self.parts:
            outcomes = part.scorer(prompts, responses)
            for row, (prompt, outcome) in enumerate(zip(prompts, outcomes, strict=True)):
                if not isinstance(outcome, Unscored) and abs(outcome) < _LARGEST:
                    values[row] += part.weight * outcome
                    continue
                reason = outcome.reason if isinstance(outcome, Unscored) else f"returned {outcome}"
                failure = Failure(
                    row, part.name, reason, prompt.origin, prompt.plain, responses[row]
                )
                failures.setdefault(row, failure)
                values[row] = math.nan
        return Scores(tuple(values), tuple(failures.values()))


def quoted(value: object) -> str:
    """For `Scorer.shown`."""
    return shorten(repr(value), _QUOTED_CHARS)


def shorten(text: str, limit: int = _SHOWN_CHARS) -> str:
    """Keep both ends: the question opens a text, and the answer closes it."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-(limit // 2) :]}"
