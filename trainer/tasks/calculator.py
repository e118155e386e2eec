"""Products that a tiny model cannot work out: the prompts and the tool of the `calculator` task."""

import random
import re
from functools import cache

from trainer.data.compact import Examples
from trainer.data.examples import Example, Message
from trainer.data.splits import Splits

_HELD_OUT, _PROMPTS = 1000, 10_000


def calculate(expression: str) -> int:
    """Multiply two whole numbers.

    Args:
        expression: The product, such as 472*38.
    """
    if not (factors := re.fullmatch(r"\s*(\d{1,18})\s*\*\s*(\d{1,18})\s*", expression)):
        raise ValueError("not a product")
    return int(factors[1]) * int(factors[2])


@cache
def examples() -> Splits:
    """The starting model never saw the held-out products."""
    pairs = [(a, b) for a in range(100, 1000) for b in range(10, 100)]
    made = [
        Example(
            messages=(Message("user", f"{a}*{b}"),),
            origin=f"calculator prompt {number}",
            ground_truth=str(a * b),
            data_source="calculator",
        )
        for number, (a, b) in enumerate(random.Random(0).sample(pairs, _PROMPTS), 1)
    ]
    val, test, train = made[:_HELD_OUT], made[_HELD_OUT : 2 * _HELD_OUT], made[2 * _HELD_OUT :]
    return Splits(Examples(train), Examples(val), Examples(test))
