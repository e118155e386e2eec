"""Validation and test sets that share no prompt with training, nor with each other."""

from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trainer.data.compact import Examples
from trainer.data.examples import Example
from trainer.data.history import History, marks
from trainer.errors import InputError

_MOST_HELD_OUT = 0.15
"""Of the training prompts, for each of the two sets."""
_MOST_SOURCES = 16
"""More kinds of `data_source` than this are labels of rows, and not names of sets."""
_ALL_TRAINED = (
    "the model has already trained on every prompt that could validate or test it; give new ones "
    "in data.val and data.test"
)


@dataclass(frozen=True)
class Splits:
    train: Sequence[Example]
    val: Sequence[Example] = ()
    test: Sequence[Example] = ()
    notices: tuple[str, ...] = ()
    """A line for everything that was left out or changed, with its count."""
    history: History = field(default_factory=History)
    """What the model was trained on is not held out, and what was held out from it stays so."""


def split(given: Splits, size: int) -> Splits:
    """Fill each empty set with up to `size` prompts of `train`, taking all their rows along.

    A prompt's place depends only on its text, so neither the seed nor the order of rows moves it.
    """
    notices, history = list(given.notices), given.history
    rows, val_rows, test_rows = parts = _united(given)
    every = marks(Examples.of(*parts))
    trained, was_val, was_test = (
        set(every[np.isin(every, known).any(1), 0].tolist())
        for known in (history.trained, history.val, history.test)
    )
    val, test = set(val_rows.hashes), set(test_rows.hashes)
    if spent := (val | test) & trained:
        if any(keys and keys <= spent for keys in (val, test)):
            raise InputError(_ALL_TRAINED)
        val, test = val - spent, test - spent
        notices.append(f"Left out {len(spent)} held-out prompts that the model has trained on.")
    if shared := sorted(val & test):
        val, test = val - set(shared[1::2]), test - set(shared[::2])
        notices.append(f"Divided the {len(shared)} prompts that validation and test both hold.")
    if leaked := sum(key in val or key in test for key in rows.hashes):
        notices.append(f"Left out {leaked} training rows whose prompt is also held out.")
    pool = sorted({key for key in rows.hashes if key not in val and key not in test})
    count = max(1, min(size, int(len(pool) * _MOST_HELD_OUT)))
    kept = (was_val | was_test).intersection(pool) - trained
    fresh = [key for key in pool if key not in trained and key not in kept]
    # From opposite ends, so that a larger `size` extends each set instead of mixing them.
    held_val = val or _topped_up(kept - was_test, fresh, count)
    held_test = test or _topped_up(kept & was_test, fresh[::-1], count)
    held = held_val | held_test | kept
    if kept:
        notices.append(f"{len(kept)} prompts stay held out, as they were in the earlier run.")
    if trained and not (held_val and held_test):
        raise InputError(_ALL_TRAINED)
    drawn = [len(keys) for keys, named in ((held_val, val), (held_test, test)) if not named]
    if trained and drawn and min(drawn) < count:
        notices.append(
            f"The model has trained on the rest, so a set has {min(drawn)}, not {count}."
        )
    train = rows.select(place for place, key in enumerate(rows.hashes) if key not in held)
    if not (train and held_val and held_test):
        raise InputError(
            f"too few prompts: {len(pool) - len(kept)} different ones are left for training, and "
            "validation and test each need one of their own; add more, or use other files for them"
        )
    val_rows = _select(val_rows if val else rows, held_val)
    return Splits(train, val_rows, _select(test_rows if test else rows, held_test), tuple(notices))


def hold_out(given: Splits, size: int, *, each_val_set: bool = False) -> Splits:
    """As `split`, for evaluation: each held-out set has at most `size` prompts, each once.

    Named validation sets share that number, unless it is to hold for `each_val_set`.
    """
    whole = split(given, size)
    notices, held = list(whole.notices), []
    for label, part in (("validation", whole.val), ("test", whole.test)):
        rows = Examples.of(part)
        first = {key: place for place, key in reversed(list(enumerate(rows.hashes)))}
        order = rows.select(first[key] for key in sorted(first))
        apart = each_val_set and label == "validation"
        held.append(_first_of_each(order, size) if apart else order[:size])
        if len(first) < len(rows):
            notices.append(f"Left out {len(rows) - len(first)} {label} rows that repeat a prompt.")
    val, test = map(_named, held)
    counts = dict.fromkeys((one.held_out_set for one in whole.val), 0)
    counts |= Counter(one.held_out_set for one in val)
    if sizes := ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()) if name):
        cut = not each_val_set and len(whole.val) > size
        advice = " They share eval.prompts; named as data.val.NAME=FILE, each gets that many."
        notices.append(f"Validation sets, with their prompts: {sizes}.{advice * cut}")
    history = given.history.adding(val=marks(held[0]), test=marks(held[1]))
    return Splits(whole.train, val, test, tuple(notices), history)


def _united(given: Splits) -> list[Examples]:
    """The three sets, with one hash for all prompts that are written the same or read the same."""
    parts = [Examples.of(part) for part in (given.train, given.val, given.test)]
    hashes, readings = marks(Examples.of(*parts)).T
    groupings = [np.unique(column, return_inverse=True)[1] for column in (readings, hashes)]
    before = None
    while before is None or (before != hashes).any():
        before = hashes
        for groups in groupings:
            lowest = np.full_like(hashes, np.iinfo(hashes.dtype).max)
            np.minimum.at(lowest, groups, hashes)
            hashes = lowest[groups]
    for part in parts:
        part.hashes, hashes = array("Q", hashes[: len(part)].tobytes()), hashes[len(part) :]
    return parts


def _topped_up(kept: set[int], fresh: Sequence[int], count: int) -> set[int]:
    """Half of `fresh` is the other set's."""
    return kept.union(fresh[: min(max(count - len(kept), 0), len(fresh) // 2)])


def _select(rows: Examples, keys: set[int]) -> Examples:
    return rows.select(place for place, key in enumerate(rows.hashes) if key in keys)


def _first_of_each(examples: Examples, size: int) -> Examples:
    kept, counts = [], Counter[str]()
    for place, example in enumerate(examples):
        counts[example.held_out_set] += 1
        if counts[example.held_out_set] <= size:
            kept.append(place)
    return examples.select(kept)


def _named(examples: Sequence[Example]) -> tuple[Example, ...]:
    """As in verl, a set that mixes data sources is scored for each of them."""
    sources = {one.data_source for one in examples}
    if any(one.held_out_set for one in examples) or not 1 < len(sources) <= _MOST_SOURCES:
        return tuple(examples)
    return tuple(replace(one, held_out_set=one.data_source) for one in examples)
