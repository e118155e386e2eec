"""Reads the curves of a page's runs. If they are long, a second process does so meanwhile."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from autotune.report.html.curves import SIGNALS, Curves, curves_of
from autotune.store.run_folder import RunFolder
from trainer.child import GONE, Child

# Less is read in the time that a process takes to start.
_MUCH_BYTES = 100_000_000


def start_reading(runs: Sequence[RunFolder], points: int) -> Callable[[], list[Curves]]:
    """Gives a function that waits for each run's curves, thinned to about `points` points."""
    here = partial(read_all, runs, points)
    paths = (run.metrics_path for run in runs)
    if len(runs) < 2 or sum(p.stat().st_size for p in paths if p.exists()) < _MUCH_BYTES:
        return here
    child = Child(f"{__name__}_process")
    with suppress(*GONE):
        child.connection.send(([run.path for run in runs], points))

    def wait() -> list[Curves]:
        try:
            curves: list[Curves] = child.connection.recv()
        except GONE:
            return here()
        finally:
            child.stop()
        return curves

    return wait


def read_all(runs: Sequence[RunFolder], points: int) -> list[Curves]:
    return [curves_of(run.read_curves(SIGNALS, named=True), points) for run in runs]
