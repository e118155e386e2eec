"""Settings of the whole process, which decide how it holds on to memory."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD_BYTES = 32 << 20
_FRUGAL_THRESHOLD_BYTES = 1 << 19
_NEVER = -1
_KEPT_KERNELS = 64


@cache
def tune_process() -> None:
    """Call before the first forward pass, which is when oneDNN reads its settings."""
    # The code for each shape of product takes about a megabyte, and oneDNN and PyTorch would each
    # keep a thousand. Most never recur, as the number of tokens changes with every batch.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KEPT_KERNELS))
    # glibc would hand large blocks back at once, and each step would fault them in again.
    _set_thresholds(mmap=_LARGEST_MMAP_THRESHOLD_BYTES, trim=_NEVER)


def free_memory_at_once() -> None:
    """Slower, but weights that are gathered and dropped again leave no holes in the heap."""
    tune_process()
    _set_thresholds(mmap=_FRUGAL_THRESHOLD_BYTES, trim=_FRUGAL_THRESHOLD_BYTES)


def _set_thresholds(mmap: int, trim: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, mmap)
        mallopt(_M_TRIM_THRESHOLD, trim)
