"""What a mistyped key was meant to be. A key that merely looks alike is worse than none."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_MOST = 3
_SHORT = 3
"""In a key of so few letters, another letter makes another word."""


def suggest(key: str, known: Iterable[str]) -> str:
    """The end of a sentence that calls `key` unknown. Earlier keys in `known` are preferred."""
    others = [other for other in known if other != key]
    near = [other for other in others if _is_slip(key, other)][:1]
    near = near or [other for other in others if _is_part(key, other)]
    near = [f"`{other}`" for other in near if other.count(".") <= near[0].count(".")]
    return f"; did you mean {' or '.join(near[:_MOST])}?" if near else ""


def _words(key: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", key.lower())


def _is_slip(key: str, other: str) -> bool:
    """One letter added, dropped, changed or moved, whatever the case and the punctuation."""
    typed, real = ("".join(_words(one)) for one in (key, other))
    needed = max(len(typed), len(real)) - (len(typed) > _SHORT)
    if min(len(typed), len(real)) < needed:
        return False
    return (
        sum(run.size for run in SequenceMatcher(None, typed, real).get_matching_blocks()) >= needed
    )


def _is_part(key: str, other: str) -> bool:
    """`lr` for `actor.lr`, and `rollout.max_tokens` for `rollout.max_response_tokens`."""
    typed, real = _words(key), _words(other)
    in_place = key.rpartition(".")[0] in ("", other.rpartition(".")[0])
    lacks_a_word = {*typed} <= {*real} and len(real) == len(typed) + 1
    return in_place and lacks_a_word and typed[-1:] == real[-1:]
