"""Which prompts and random numbers each step gets. Three counters hold all of its state."""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


class Stream(IntEnum):
    """Independent sources of random numbers under one seed."""

    PROMPTS = 0
    SAMPLING = 1
    MINI_BATCHES = 2
    EVALUATION = 3


@dataclass(frozen=True, slots=True)
class Position:
    epoch: int = 0
    offset: int = 0
    draws: int = 0
    """Batches drawn so far."""


def uniforms(rows: int, tokens: int, stream: Stream, *key: int) -> Tensor:
    """One number for each token of each row. Every worker draws them all and uses its own rows."""
    generator = np.random.default_rng([stream, *key])
    return torch.from_numpy(generator.random((rows, tokens), dtype=np.float32))


def held_out_uniforms(places: range, prompts: int, n: int, tokens: int, test: bool) -> Tensor:
    """For the `n` responses to each of these held-out prompts, however the prompts are divided.

    A prompt's first response gets the same numbers whatever `n` is.
    """
    responses = []
    for number in range(n):
        bits = np.random.PCG64([Stream.EVALUATION, test])
        # Each of the generator's steps gives two numbers.
        steps, odd = divmod((number * prompts + places.start) * tokens, 2)
        drawn = np.random.Generator(bits.advance(steps)).random(
            odd + len(places) * tokens, np.float32
        )
        responses.append(drawn[odd:].reshape(-1, tokens))
    return torch.from_numpy(np.stack(responses, 1).reshape(-1, tokens))


def permutation(count: int, stream: Stream, *key: int) -> list[int]:
    order: list[int] = np.random.default_rng([stream, *key]).permutation(count).tolist()
    return order


def next_batch(
    position: Position, count: int, size: int, seed: int | None
) -> tuple[list[int], Position]:
    """The next `size` of `count` prompts, and the position after them.

    An epoch's last, short batch is left out, so that no prompt is in a batch twice unless there are
    fewer prompts than one batch. Without a `seed` the order is the file's, and none is left out.
    """
    epoch, offset = position.epoch, position.offset
    if seed is None:
        laps, end = divmod(offset + size, count)
        ahead = Position(epoch + laps, end, position.draws + 1)
        return [number % count for number in range(offset, offset + size)], ahead
    batch: list[int] = []
    while len(batch) < size:
        wanted = min(size - len(batch), count)
        if offset + wanted > count:
            epoch, offset = epoch + 1, 0
        batch += _epoch_order(count, seed, epoch)[offset : offset + wanted]
        offset += wanted
    return batch, Position(epoch, offset, position.draws + 1)


def drawn(position: Position, count: int, seed: int | None) -> list[int] | slice:
    """The prompts of all the batches before `position`."""
    if position.epoch or seed is None:
        return slice(count if position.epoch else position.offset)
    return _epoch_order(count, seed, 0)[: position.offset]


@lru_cache(maxsize=1)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return permutation(count, Stream.PROMPTS, seed, epoch)
