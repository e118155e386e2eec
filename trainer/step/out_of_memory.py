"""Retrying work after a failed allocation, with less of it in memory at once."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from trainer.interface import Notice

T = TypeVar("T")


def is_allocation_failure(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError, which only its message sets apart.
    from_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return from_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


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
