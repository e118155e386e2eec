"""Faults, put between the task's reward and the trainer. The product is not told about them.

A fault hits every call of the reward while it lasts, validation included.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainer.data.examples import Example
from trainer.rewards.reward import Reward

Fault = Callable[[float, str, float, float], float]
"""(true reward, response, share of the run that has passed, a number from 0 to 1) -> reward."""


def _in_stretch(progress: float) -> bool:
    return 0.5 < progress <= 0.75


def nan_rewards(reward: float, response: str, progress: float, chance: float) -> float:
    """A fifth of the rewards are NaN throughout, and all of them for a quarter of the run."""
    return math.nan if _in_stretch(progress) or chance < 0.2 else reward


def outliers(reward: float, response: str, progress: float, chance: float) -> float:
    """For a quarter of the run, one response in ten gets 1,000 or -1,000."""
    return math.copysign(1000, chance - 0.05) if _in_stretch(progress) and chance < 0.1 else reward


def inverted(reward: float, response: str, progress: float, chance: float) -> float:
    """For a quarter of the run, right is wrong. The rewards stay in their range."""
    return 1 - reward if _in_stretch(progress) else reward


def hackable(reward: float, response: str, progress: float, chance: float) -> float:
    """From the start, the grader gives double marks to any answer that fills the length limit."""
    return 2.0 if len(response) >= 4 else reward


@dataclass
class Tap:
    """A scorer that passes on the true reward, through a fault if it has one."""

    reward: Reward
    fault: Fault | None = None
    progress: float = 0.0
    responses: Sequence[str] = ()
    """Those of the latest call."""

    def __call__(self, prompts: Sequence[Example], responses: Sequence[str]) -> Sequence[float]:
        self.responses = responses
        values = self.reward.score(prompts, responses).values
        if self.fault is None:
            return values
        return [
            self.fault(value, response, self.progress, self._chance(prompt, row))
            for row, (prompt, response, value) in enumerate(
                zip(prompts, responses, values, strict=True)
            )
        ]

    def _chance(self, prompt: Example, row: int) -> float:
        """Alike in paired runs, however often each has called the reward."""
        return zlib.crc32(f"{prompt.origin} {row} {self.progress}".encode()) / 2**32
