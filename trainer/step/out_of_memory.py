"""Retrying work after a failed allocation, with less of it in memory at once."""

import gc
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from trainer.interface import Notice

T = TypeVar("T")

_FIRST_PATIENCE = 4


def is_allocation_failure(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError, which only its message sets apart.
    from_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return from_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Limit:
    """A size that a failed allocation lowers, and that doubles again when none has failed lately.

    What took the memory may have been passing: one long batch, or another program on the card.
    """

    def __init__(self, most: float = math.inf) -> None:
        self.value = self._most = most
        self._patience, self._calm, self._raised = _FIRST_PATIENCE, 0, False

    def lower(self, value: int) -> int:
        if self._raised:  # The memory is lacking for good, so ask ever less often.
            self._patience *= 2
        self.value, self._calm, self._raised = value, 0, False
        return value

    def relax(self) -> float:
        """Call this once for each round of the work."""
        self._calm += 1
        if self._calm >= self._patience and self.value < self._most:
            self.value, self._calm, self._raised = min(2 * self.value, self._most), 0, True
        return self.value


class Retrier:
    """Runs work that can start over, and counts the allocations that failed."""

    def __init__(self, notices: list[Notice]) -> None:
        self._notices = notices
        self._failures = 0

    def run(self, doing: str, work: Callable[[], T], economize: Callable[[], str | None]) -> T:
        """`economize` makes the next try smaller and says how, or `None` if nothing is left."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_allocation_failure(error):
                    raise
                if (remedy := economize()) is None:
                    raise MemoryError(
                        f"Out of memory while {doing}, with nothing left to make smaller. Lower "
                        "`rollout.max_response_tokens` or `data.max_prompt_tokens`, set "
                        "`model.lora_rank`, or shard over more `workers` with `strategy: fsdp2`."
                    ) from error
            # Only here, past the handler, has the traceback let go of the failed try's tensors.
            gc.collect()
            torch.cuda.empty_cache()
            self._failures += 1
            message = f"An allocation failed while {doing}; retried with {remedy}."
            self._notices.append(Notice("out_of_memory", message))

    def take_failures(self) -> int:
        failures, self._failures = self._failures, 0
        return failures
