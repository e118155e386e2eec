"""The reward and the tool of the GRPO workloads, which are free to compute."""

import zlib


def arbitrary(
    data_source: str, solution_str: str, ground_truth: object, extra_info: object
) -> float:
    """Different for each response, so that every group has signal and none is skipped."""
    return zlib.crc32(solution_str.encode()) / 2**32


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b
