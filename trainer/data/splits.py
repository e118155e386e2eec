"""Validation and test sets that share no prompt with training, nor with each other."""

import hashlib
from collections.abc import Sequence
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


def hold_out(given: Splits[ExampleT], size: int) -> Splits[ExampleT]:
    """Fill the empty sets from `train`, and cut both to `size`.

    A prompt's place depends only on its text, so neither the seed nor the order of rows moves it.
    """
    notices = list(given.notices)
    test, val = _unique(given.test), _unique(given.val)
    for label, before, after in (("test", given.test, test), ("validation", given.val, val)):
        if len(after) < len(before):
            notices.append(f"Left out {len(before) - len(after)} repeated {label} prompts.")
    if shared := val.keys() & test.keys():
        val, test = _divide(val, test, shared)
        notices.append(
            f"Divided the {len(shared)} prompts that validation and test have in common."
        )
    pool = {
        key: one for key, one in _unique(given.train).items() if key not in val and key not in test
    }
    count = max(1, min(size, int(len(pool) * _MOST_HELD_OUT)))
    ranked = list(pool.items())
    # From opposite ends, so that a larger `size` extends each set instead of mixing them.
    held_val, held_test = val or dict(ranked[:count]), test or dict(ranked[-count:])
    if leaked := sum(one.key in val or one.key in test for one in given.train):
        notices.append(f"Left out {leaked} training rows whose prompt is also held out.")
    train = tuple(
        one for one in given.train if one.key not in held_val and one.key not in held_test
    )
    if not train or held_val.keys() & held_test.keys():
        raise InputError(
            f"too few prompts: {len(pool)} different ones are left for training, and validation "
            "and test each need one of their own; add more, or use other files for them"
        )
    val_kept, test_kept = tuple(held_val.values())[:size], tuple(held_test.values())[:size]
    return Splits(train, val_kept, test_kept, tuple(notices))


def _unique(examples: Sequence[ExampleT]) -> dict[str, ExampleT]:
    """The first example of each prompt, in an order that looks random and never changes."""
    first = {example.key: example for example in reversed(examples)}
    return {key: first[key] for key in sorted(first, key=_rank)}


def _rank(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest()


def _divide(
    val: dict[str, ExampleT], test: dict[str, ExampleT], shared: set[str]
) -> tuple[dict[str, ExampleT], dict[str, ExampleT]]:
    to_val = set(sorted(shared, key=_rank)[::2])
    kept_val = {key: one for key, one in val.items() if key not in shared or key in to_val}
    return kept_val, {key: one for key, one in test.items() if key not in to_val}
