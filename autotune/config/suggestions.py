"""What a mistyped key was meant to be. A key that merely looks alike is worse than none."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_MOST = 3
_OTHER_WORDS = ({"speed", "seed"}, {"mode", "model"}, {"beta", "betas"}, {"stop", "top"})
"""A letter apart, but no slip of the hand."""
# Sections and names that mean something of their own wherever they stand.
_OWN_MEANINGS = ("path", "name", "eval", "critic", "reward", "watchdog", "kl")


def suggest(key: str, known: Iterable[str]) -> str:
    """The end of a sentence that calls `key` unknown. Earlier keys in `known` are preferred."""
    known = list(known)
    for is_near in (_respelt, _misspelt, _shortened, _misplaced):
        if near := [other for other in known if other != key and is_near(key, other)]:
            near = [other for other in near if other.count(".") <= near[0].count(".")]
            count = 1 if is_near in (_respelt, _misspelt) else _MOST
            return f"; did you mean {' or '.join(f'`{other}`' for other in near[:count])}?"
    return ""


def _words(key: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", key.lower())


def _respelt(key: str, other: str) -> bool:
    """`actor_lr`, `data.batchSize`."""
    return "".join(_words(key)) == "".join(_words(other))


def _misspelt(key: str, other: str) -> bool:
    """`actor.lrr`, but not `max_lr_ratio` for `min_lr_ratio`."""
    typed, real = _words(key), _words(other)
    return len(typed) == len(real) and all(map(_is_slip, typed, real))


def _is_slip(typed: str, real: str) -> bool:
    if {typed, real} in _OTHER_WORDS:
        return False
    return sorted(typed) == sorted(real) or SequenceMatcher(None, typed, real).ratio() >= 0.8


def _shortened(key: str, other: str) -> bool:
    """`rollout.max_tokens` for `rollout.max_response_tokens`."""
    (section, _, name), (its_section, _, its_name) = key.rpartition("."), other.rpartition(".")
    typed, real = set(_words(name)), set(_words(its_name))
    return bool(section) and section == its_section and typed < real and len(real - typed) == 1


def _misplaced(key: str, other: str) -> bool:
    """`lr`, or `actor.temperature`."""
    section, _, name = key.rpartition(".")
    its_section, _, its_name = other.rpartition(".")
    if name != its_name or not section:
        return name == its_name
    is_plain = all(part.isalpha() or not part for part in (section, its_section))
    return is_plain and not {section, its_section, name} & {*_OWN_MEANINGS}
