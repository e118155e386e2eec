"""Two-digit addition: the prompts of the `arithmetic` task."""

import random
from functools import cache

from trainer.data.compact import Examples
from trainer.data.examples import Example, Message, StoredResponse
from trainer.data.splits import Splits

_HELD_OUT = 1000
_STORED_RESPONSES = 4
SLIP_RATE = 0.3
"""The chance that the starting model draws a digit at random."""


@cache
def examples() -> Splits:
    """The starting model never saw the held-out sums.

    Held-out prompts store the right answer. The others store answers with slips, for replay.
    """
    rng = random.Random(0)
    sums = [(a, b) for a in range(10, 100) for b in range(10, 100)]
    rng.shuffle(sums)
    made = []
    for index, (a, b) in enumerate(sums):
        truth, held_out = str(a + b), index < 2 * _HELD_OUT
        answers = [truth] if held_out else [_slip(truth, rng) for _ in range(_STORED_RESPONSES)]
        made.append(
            Example(
                messages=(Message("user", f"{a}+{b}="),),
                origin=f"arithmetic prompt {index + 1}",
                ground_truth=truth,
                data_source="arithmetic",
                stored=tuple(StoredResponse(one, float(one == truth)) for one in answers),
            )
        )
    val, test, train = made[:_HELD_OUT], made[_HELD_OUT : 2 * _HELD_OUT], made[2 * _HELD_OUT :]
    return Splits(Examples(train), Examples(val), Examples(test))


def _slip(answer: str, rng: random.Random) -> str:
    return "".join(str(rng.randrange(10)) if rng.random() < SLIP_RATE else d for d in answer)
