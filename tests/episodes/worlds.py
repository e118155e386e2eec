"""Tools, environments and rewards, as a user would write them."""

import asyncio
import os
import random
import threading
import time
from pathlib import Path


def multiply(a: int, b: int) -> int:
    """
    Multiplies two integers.

    Args:
        a: The first integer.
        b: The second integer.

    Returns:
        The product of the two integers.
    """
    return a * b


async def meet(folder: str, name: str, others: int) -> str:
    """Waits until that many callers are there at once.

    Args:
        folder: Where they meet.
        name: The caller's.
        others: How many.
    """
    Path(folder, name).touch()
    while len(os.listdir(folder)) < others:
        await asyncio.sleep(0.01)
    return "met"


def act(what: str) -> str:
    """Misbehaves, or else repeats the text.

    Args:
        what: What to do.
    """
    if what == "die":
        os._exit(1)
    if what == "hang":
        time.sleep(600)
    if what == "raise":
        raise RuntimeError("out of order")
    return "word " * 5000 + "last" if what == "ramble" else what


def undescribed(a):
    return a


class IncrementEnv:
    def __init__(self):
        self._lock = threading.Lock()

    def reset(self, **kwargs) -> str | None:
        self.counter = 0
        return f" The target is {kwargs['target']}."

    def increment(self, step: int) -> int:
        """
        Increment the internal counter.

        Args:
            step: Value to add to the counter.

        Returns:
            The updated counter value.
        """
        self.counter += step
        return self.counter


def counted(environments, **kwargs):
    return [environment.counter for environment in environments]


class Judged(IncrementEnv):
    async def get_reward(self) -> float:
        return self.counter / 10


class Guess:
    """Gymnasium's five values. It draws its secret from the global generator."""

    def reset(self, seed=None):
        self.secret = random.randrange(10**9)
        return f"Say {self.secret}.", {}

    def step(self, text):
        act(text)
        return f"You said {text}", 1 if text == "stop" else 0.25, text == "stop", False, {}


class Digits:
    """For the arithmetic model: a right sum earns 1, and a wrong one gets another try."""

    def reset(self, prompt, answer):
        self.prompt, self.answer = prompt, answer

    def step(self, text):
        return self.prompt, float(text == self.answer), text == self.answer


BY_NAME = {"counter": Judged, "guess": Guess}


def last_words(completions, **kwargs):
    return [float(len(completion[-1]["content"])) for completion in completions]


def calculate(expression: str) -> int:
    """Multiplies, unless the file that $OUTAGE names exists.

    Args:
        expression: The product.
    """
    if os.path.exists(os.environ["OUTAGE"]):
        raise ConnectionError("the service is down")
    a, b = expression.split("*")
    return int(a) * int(b)


def hurried(completions, answer, **kwargs):
    """A call costs more than a right answer earns."""
    pairs = zip(completions, answer, strict=True)
    return [(one[-1]["content"] == truth) - 2 * (len(one) > 1) for one, truth in pairs]
