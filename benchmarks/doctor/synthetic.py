"""Seeded reward curves whose truth is known, in many shapes, scales and kinds of noise."""

import math
import random
from dataclasses import dataclass

from trainer.signals import Signals

NOISES = ("gaussian", "heavy-tailed", "drifting", "pass/fail", "one prompt")
# Scale and offset: a score from 0 to 1, a percentage, summed rewards, and three reward models.
_UNITS = ((1, 0), (1, 0), (100, 0), (2.5, 0), (2, -1), (4, -6), (3, 10))


@dataclass(frozen=True)
class Curve:
    records: list[Signals]
    noise: str
    every: int
    onset: int | None
    """The first step of the fall. None for a healthy run."""
    fall_steps: int


def curve(seed: int, *, collapses: bool) -> Curve:
    """A run that logs only its reward, which is the least that a log can give."""
    rng = random.Random(f"{seed} {collapses}")
    noise, every = NOISES[seed % len(NOISES)], rng.choice((1, 1, 1, 2, 5, 10))
    steps = every * rng.choice((60, 100, 200, 400))
    start = rng.uniform(0.02, 0.5)
    top = rng.uniform(max(start, 0.45), 0.97) if rng.random() < 0.85 or collapses else start
    pace = steps * rng.uniform(0.03, 0.3)
    onset = int(steps * rng.uniform(0.35, 0.7)) if collapses else None
    fall_steps = min(rng.choice((1, 3, 10, 20)), steps // 8)
    floor = rng.choice((0, 0, 0.1, 0.3))
    scale, offset = rng.choice(_UNITS)
    if offset:
        floor = 0  # Where zero means nothing, a collapse is a fall to below the start.
    sample = _Sampler(rng, noise)
    rewards = []
    for step in range(1, steps + 1):
        level = top + (start - top) * math.exp(-min(step, onset or step) / pace)
        if onset and step >= onset:
            level *= 1 - (1 - floor) * min(1, (step - onset + 1) / fall_steps)
        rewards.append(sample(level) * scale + offset)
    records = [
        Signals(step, reward=sum(rewards[step - every : step]) / every)
        for step in range(every, steps + 1, every)
    ]
    return Curve(records, noise, every, onset, fall_steps)


class _Sampler:
    def __init__(self, rng: random.Random, noise: str) -> None:
        self._rng, self._noise = rng, noise
        self._spread = rng.choice((0.005, 0.02, 0.05, 0.1))
        self._responses = rng.choice((8, 16, 64))
        self._drift = 0.0

    def __call__(self, level: float) -> float:
        rng = self._rng
        if self._noise == "pass/fail":
            return sum(rng.random() < level for _ in range(self._responses)) / self._responses
        if self._noise == "one prompt":
            # Most prompts are either easy or hard, so their eight responses agree.
            chance = rng.betavariate(level + 1e-9, 1 - level + 1e-9)
            return sum(rng.random() < chance for _ in range(8)) / 8
        error = rng.gauss(0, self._spread)
        if self._noise == "heavy-tailed":
            error /= math.sqrt(rng.gammavariate(1.5, 2))  # Student's t, 3 degrees of freedom.
        if self._noise == "drifting":
            error = self._drift = 0.6 * self._drift + 0.8 * error
        return level + error


def eight_responses(seed: int, *, sinks: bool) -> list[Signals]:
    """A noisy reward that loses 30% to 40% for good; or one that only has a brief peak."""
    rng = random.Random(f"{seed} {sinks}")
    top, pace, turn = rng.uniform(0.45, 0.8), rng.uniform(5, 25), rng.randrange(80, 140)
    factor, end = (rng.uniform(0.6, 0.7), 200) if sinks else (rng.uniform(1.2, 1.5), turn + 10)
    records = []
    for step in range(1, 201):
        level = top * (1 - 0.6 * math.exp(-step / pace)) * (factor if turn < step <= end else 1)
        records.append(Signals(step, reward=sum(rng.random() < level for _ in range(8)) / 8))
    return records
