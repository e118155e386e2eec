"""The metrics of one of our own runs."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.logs.records import Recorder
from trainer.signals import Signals


def is_metrics(head: str, path: Path) -> bool:
    return False


def run_records(lines: Iterable[str], folder: Path, recorder: Recorder) -> Iterator[Signals]:
    yield from ()
