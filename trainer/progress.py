"""Lines of progress for work that turns out to take more than a few seconds."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
logger = logging.getLogger(__name__)
"""The command line shows its lines. A program sees them at the level INFO."""
_FIRST_S, _EVERY_S = 2.0, 5.0


def tracked(items: Iterable[T], doing: str, unit: str, total: int | None = None) -> Iterator[T]:
    """Yields `items`, logging such lines as `Reading train.csv: 120,000 rows`."""
    due = time.monotonic() + _FIRST_S
    for done, item in enumerate(items):
        if (now := time.monotonic()) >= due and done:
            due = now + _EVERY_S
            logger.info(f"{doing}: {done:,}{f' of {total:,}' if total else ''} {unit}")
        yield item


def show_on_stderr() -> None:
    """Through a copy of the descriptor, since a run later points the original at its log file."""
    with suppress(OSError):
        stream = os.fdopen(os.dup(2), "w", errors="replace")
        logger.handlers, logger.propagate = [logging.StreamHandler(stream)], False
        logger.setLevel(logging.INFO)
