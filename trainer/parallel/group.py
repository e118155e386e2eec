"""The workers of one run, as each of them sees the others. This base is a worker on its own.

Every worker holds the whole batch, which is small, and runs the models on its share only. So
advantages, denominators and signals are computed by the same code for one worker as for many.
"""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


class Group:
    rank = 0
    size = 1

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This worker's part. It is contiguous, so neighbours with one prompt stay together."""
        count = len(items)
        return items[count * self.rank // self.size : count * (self.rank + 1) // self.size]

    def gather(self, items: Sequence[T]) -> list[T]:
        """Every worker's items, joined in the order of their ranks."""
        return list(items)

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the workers."""

    def exchange_rows(self, tensors: Sequence[Tensor]) -> None:
        """Make each tensor whole again, from the `rows_of` it that each worker has filled in."""


def rows_of(length: int, rank: int, size: int) -> slice:
    """The rows that `torch.chunk`, and so FSDP2, gives to a rank."""
    chunk = -(-length // size)
    return slice(min(rank * chunk, length), min((rank + 1) * chunk, length))
