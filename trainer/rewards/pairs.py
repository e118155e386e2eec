"""Preference pairs, and how often a scorer orders them rightly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer.data.examples import Example
from trainer.data.sources import group_responses
from trainer.data.splits import Splits, split
from trainer.errors import InputError

_HELD_OUT_PROMPTS = 500
"""In each of validation and test, where the data brings neither."""


@dataclass(frozen=True, slots=True)
class Accuracy:
    share: float
    """Of the pairs; a tie counts half."""
    error: float
    """Standard error, allowing for pairs that share a prompt."""
    pairs: int
    prompts: int


def pairs_of(example: Example) -> list[tuple[int, int]]:
    """The places in `stored` of each better and worse response."""
    scored = [(n, r.text, r.score) for n, r in enumerate(example.stored) if r.score is not None]
    return [
        (a, b) for a, one, high in scored for b, other, low in scored if high > low and one != other
    ]


def preference_splits(given: Splits) -> Splits:
    """The examples that hold a pair, divided by prompt."""
    parts = [group_responses(part) for part in (given.train, given.val, given.test)]
    train, val, test = (tuple(one for one in part if pairs_of(one)) for part in parts)
    if not train:
        raise InputError(
            f"{given.train[0].origin}: no preference pair here or in any other row; give columns "
            "`chosen` and `rejected`, or several responses to a prompt with different scores"
        )
    notices = given.notices
    if flat := sum(map(len, parts)) - len(train) - len(val) - len(test):
        notices += (f"Left out {flat} prompts with no response that is better than another.",)
    return split(
        replace(given, train=train, val=val, test=test, notices=notices), _HELD_OUT_PROMPTS
    )


def accuracy(examples: Sequence[Example], scores: Sequence[Sequence[float]]) -> Accuracy:
    """`scores` has one number for each stored response of each example."""
    by_prompt: dict[str, list[float]] = {}
    for example, row in zip(examples, scores, strict=True):
        outcomes = [
            0.5 if row[a] == row[b] else float(row[a] > row[b]) for a, b in pairs_of(example)
        ]
        by_prompt.setdefault(example.key, []).extend(outcomes)
    count = sum(map(len, by_prompt.values()))
    share = sum(map(sum, by_prompt.values())) / count
    spread = sum((sum(one) - share * len(one)) ** 2 for one in by_prompt.values())
    # A few prompts that are all right have no spread, and still leave doubt.
    error = max(math.sqrt(spread) / count, 1 / (len(by_prompt) + 2))
    return Accuracy(share, error, count, len(by_prompt))
