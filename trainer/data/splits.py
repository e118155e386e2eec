"""Validation and test sets that share no prompt with training, nor with each other."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from trainer.data.examples import Example
from trainer.errors import InputError

ExampleT = TypeVar("ExampleT", bound=Example)
_MOST_HELD_OUT = 0.15
"""Of the training prompts, for each of the two sets."""


@dataclass(frozen=True)
class Splits(Generic[ExampleT]):
    train: tuple[ExampleT, ...]
    val: tuple[ExampleT, ...] = ()
    test: tuple[ExampleT, ...] = ()
    notices: tuple[str, ...] = ()
    """A line for everything that was left out or changed, with its count."""


def split(given: Splits[ExampleT], size: int) -> Splits[ExampleT]:
    """Fill each empty set with up to `size` prompts of `train`, taking all their rows along.

    A prompt's place depends only on its text, so neither the seed nor the order of rows moves it.
    """
    notices = list(given.notices)
    val, test = _keys(given.val), _keys(given.test)
    if shared := _shuffled(val & test):
        val, test = val - set(shared[1::2]), test - set(shared[::2])
        notices.append(f"Divided the {len(shared)} prompts that validation and test both hold.")
    rows = [(one.key, one) for one in given.train]
    if leaked := sum(key in val or key in test for key, _ in rows):
        notices.append(f"Left out {leaked} training rows whose prompt is also held out.")
    pool = _shuffled({key for key, _ in rows} - val - test)
    count = max(1, min(size, int(len(pool) * _MOST_HELD_OUT)))
    # From opposite ends, so that a larger `size` extends each set instead of mixing them.
    held_val, held_test = val or set(pool[:count]), test or set(pool[-count:])
    train = tuple(one for key, one in rows if key not in held_val and key not in held_test)
    if not train or held_val & held_test:
        raise InputError(
            f"too few prompts: {len(pool)} different ones are left for training, and validation "
            "and test each need one of their own; add more, or use other files for them"
        )
    val_rows = _select(given.val if val else given.train, held_val)
    test_rows = _select(given.test if test else given.train, held_test)
    return Splits(train, val_rows, test_rows, tuple(notices))


def hold_out(given: Splits[ExampleT], size: int) -> Splits[ExampleT]:
    """As `split`, for evaluation: each held-out set has at most `size` prompts, each once."""
    whole = split(given, size)
    notices, held = list(whole.notices), []
    for label, rows in (("validation", whole.val), ("test", whole.test)):
        first = {one.key: one for one in reversed(rows)}
        held.append(tuple(first[key] for key in _shuffled(first)[:size]))
        if len(first) < len(rows):
            notices.append(f"Left out {len(rows) - len(first)} {label} rows that repeat a prompt.")
    return Splits(whole.train, held[0], held[1], tuple(notices))


def _keys(examples: Sequence[Example]) -> set[str]:
    return {example.key for example in examples}


def _select(examples: Sequence[ExampleT], keys: set[str]) -> tuple[ExampleT, ...]:
    return tuple(example for example in examples if example.key in keys)


def _shuffled(keys: Iterable[str]) -> list[str]:
    """In an order that looks random and never changes."""
    return sorted(
        keys, key=lambda key: hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest()
    )
