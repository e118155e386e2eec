"""A reward: a weighted sum of scorers, which turns every failure into a named NaN."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from trainer.data.examples import Example

_LARGEST = 1e18
"""The square of anything larger is infinite in float32."""
_SHOWN_CHARS, _QUOTED_CHARS = 120, 400


@dataclass(frozen=True, slots=True)
class Unscored:
    """Why a scorer has no number for a response."""

    reason: str


@dataclass(frozen=True, slots=True)
class Detailed:
    """A score with further figures, which are logged and not learned from."""

    score: float | None
    """`None` where the scorer does not apply to the response."""
    extras: Mapping[str, float] = field(default_factory=dict)


ScorerResult = float | Detailed | Unscored


class Scorer(Protocol):
    def __call__(
        self, prompts: Sequence[Example], responses: Sequence[str]
    ) -> Sequence[ScorerResult]: ...

    def shown(self, prompt: Example, response: str) -> str:
        """What it reads for this response, as one line for the user."""


@dataclass(frozen=True, slots=True)
class Scores:
    values: tuple[float, ...]
    """One for each response: finite, or NaN where it failed."""
    failures: Mapping[int, str]
    """A line for the user, under the place of each response that could not be scored."""
    components: tuple[Mapping[str, float], ...]
    """For each response, each part that applies before its weight, and each extra figure."""


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    """In messages, such as "the judge"."""
    scorer: Scorer
    weight: float = 1.0
    key: str | None = None
    """Its name among the components, if it is to be one."""


@dataclass(frozen=True, slots=True)
class Reward:
    parts: tuple[Part, ...]

    @property
    def reads_environments(self) -> bool:
        return any(getattr(part.scorer, "reads_environments", False) for part in self.parts)

    def score(self, prompts: Sequence[Example], responses: Sequence[str]) -> Scores:
        """Score each response against the prompt in the same position."""
        totals: dict[int, float] = {}
        reasons: dict[int, tuple[str, str]] = {}
        components: dict[str, dict[int, float]] = {part.key: {} for part in self.parts if part.key}
        for part in self.parts:
            extras: dict[str, dict[int, float]] = {}
            for row, outcome in enumerate(map(_checked, part.scorer(prompts, responses))):
                if isinstance(outcome, Unscored):
                    reasons.setdefault(row, (part.name, outcome.reason))
                    continue
                for name, figure in outcome.extras.items():
                    if _usable(figure):
                        extras.setdefault(name, {})[row] = figure
                if outcome.score is not None:
                    totals[row] = totals.get(row, 0.0) + part.weight * outcome.score
                    components.get(part.key or "", {})[row] = outcome.score
            for name, figures in extras.items():
                components[f"{part.key}.{name}" if name in components else name] = figures
        rows = range(len(responses))
        scorer = self.parts[0].name if len(self.parts) == 1 else "every reward function"
        reasons = {row: (scorer, "returned None") for row in rows if row not in totals} | reasons
        return Scores(
            tuple(math.nan if row in reasons else totals[row] for row in rows),
            {row: failure(*reasons[row], prompts[row], responses[row]) for row in sorted(reasons)},
            tuple({n: one[row] for n, one in components.items() if row in one} for row in rows),
        )


def failure(scorer: str, reason: str, prompt: Example, response: str) -> str:
    sample = f"prompt {shorten(prompt.plain)!r}, response {shorten(response)!r}"
    return f"{scorer} {reason} on {prompt.origin} ({sample})"


def _checked(outcome: ScorerResult) -> Detailed | Unscored:
    if isinstance(outcome, Unscored):
        return outcome
    detailed = outcome if isinstance(outcome, Detailed) else Detailed(outcome)
    if detailed.score is None or _usable(detailed.score):
        return detailed
    return Unscored(f"returned {detailed.score}")


def _usable(value: float) -> bool:
    return abs(value) < _LARGEST


def quoted(value: object) -> str:
    """For `Scorer.shown`."""
    return shorten(repr(value), _QUOTED_CHARS)


def shorten(text: str, limit: int = _SHOWN_CHARS) -> str:
    """Keep both ends: the question opens a text, and the answer closes it."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-(limit // 2) :]}"
