"""Validation and test sets that share no prompt with training, nor with each other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainer.data.compact import Examples
from trainer.data.examples import Example
from trainer.errors import InputError

_MOST_HELD_OUT = 0.15
"""Of the training prompts, for each of the two sets."""
_MOST_SOURCES = 16
"""More kinds of `data_source` than this are labels of rows, and not names of sets."""


@dataclass(frozen=True)
class Splits:
    train: Sequence[Example]
    val: Sequence[Example] = ()
    test: Sequence[Example] = ()
    notices: tuple[str, ...] = ()
    """A line for everything that was left out or changed, with its count."""


def split(given: Splits, size: int) -> Splits:
    """Fill each empty set with up to `size` prompts of `train`, taking all their rows along.

    A prompt's place depends only on its text, so neither the seed nor the order of rows moves it.
    """
    notices = list(given.notices)
    rows, val_rows, test_rows = map(Examples.of, (given.train, given.val, given.test))
    val, test = set(val_rows.hashes), set(test_rows.hashes)
    if shared := sorted(val & test):
        val, test = val - set(shared[1::2]), test - set(shared[::2])
        notices.append(f"Divided the {len(shared)} prompts that validation and test both hold.")
    if leaked := sum(key in val or key in test for key in rows.hashes):
        notices.append(f"Left out {leaked} training rows whose prompt is also held out.")
    pool = sorted({key for key in rows.hashes if key not in val and key not in test})
    count = max(1, min(size, int(len(pool) * _MOST_HELD_OUT)))
    # From opposite ends, so that a larger `size` extends each set instead of mixing them.
    held_val, held_test = val or set(pool[:count]), test or set(pool[-count:])
    held = held_val | held_test
    train = rows.select(place for place, key in enumerate(rows.hashes) if key not in held)
    if not train or held_val & held_test:
        raise InputError(
            f"too few prompts: {len(pool)} different ones are left for training, and validation "
            "and test each need one of their own; add more, or use other files for them"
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
        held.append(_named(_first_of_each(order, size) if apart else order[:size]))
        if len(first) < len(rows):
            notices.append(f"Left out {len(rows) - len(first)} {label} rows that repeat a prompt.")
    counts = dict.fromkeys((one.held_out_set for one in whole.val), 0)
    counts |= Counter(one.held_out_set for one in held[0])
    if sizes := ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()) if name):
        cut = not each_val_set and len(whole.val) > size
        advice = " They share eval.prompts; named as data.val.NAME=FILE, each gets that many."
        notices.append(f"Validation sets, with their prompts: {sizes}.{advice * cut}")
    return Splits(whole.train, held[0], held[1], tuple(notices))


def _select(rows: Examples, keys: set[int]) -> Examples:
    return rows.select(place for place, key in enumerate(rows.hashes) if key in keys)


def _first_of_each(examples: Sequence[Example], size: int) -> list[Example]:
    kept, counts = [], Counter[str]()
    for example in examples:
        counts[example.held_out_set] += 1
        if counts[example.held_out_set] <= size:
            kept.append(example)
    return kept


def _named(examples: Sequence[Example]) -> tuple[Example, ...]:
    """As in verl, a set that mixes data sources is scored for each of them."""
    sources = {one.data_source for one in examples}
    if any(one.held_out_set for one in examples) or not 1 < len(sources) <= _MOST_SOURCES:
        return tuple(examples)
    return tuple(replace(one, held_out_set=one.data_source) for one in examples)
