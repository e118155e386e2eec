"""Measures that expose degenerate text, whatever the length of a response or its tokenizer."""

import re
from collections.abc import Sequence
from statistics import fmean

from trainer.sequences import Tokens

_WORD = re.compile(r"\w+|[^\w\s]")
_SHORTEST_LOOP_TOKENS = 6
_NEIGHBOURS = 4


def repetition(responses: Sequence[Sequence[int]]) -> float:
    """The mean share of a response's n-grams that occur earlier in the same response."""
    return fmean(map(_repeated_share, responses))


def _repeated_share(tokens: Sequence[int]) -> float:
    if len(tokens) < _SHORTEST_LOOP_TOKENS:
        return 0.0  # "111" is an answer, not a loop.
    # Sound text repeats more short phrases the longer it is, so n grows with the length.
    n = min(max(len(tokens) // 8, 2), 8)
    grams = list(zip(*(tokens[start:] for start in range(n)), strict=False))
    return 1 - len(set(grams)) / len(grams)


def diversity(prompts: Sequence[Tokens], texts: Sequence[str]) -> float | None:
    """The mean Jaccard distance between the words of responses to different prompts.

    A model that is sure of a different answer to each prompt scores near 1, though its entropy is
    0. Blank responses are all alike. `None` where there is only one prompt.
    """
    words = [set(_WORD.findall(t.lower())) for t in dict(zip(prompts, texts, strict=True)).values()]
    distances = [
        _distance(own, other)
        for index, own in enumerate(words)
        for other in words[index + 1 : index + 1 + _NEIGHBOURS]
    ]
    return fmean(distances) if distances else None


def _distance(first: set[str], second: set[str]) -> float:
    either = len(first | second)
    return 1 - len(first & second) / either if either else 0.0
