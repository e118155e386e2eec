"""Reads the curves of a page's runs. If they are long, a second process helps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from autotune.report.html.curves import SIGNALS, Curves, curves_of
from autotune.store.run_folder import RunFolder
from trainer.child import GONE, Child

# Less is read in the time that a process takes to start.
_MUCH_BYTES = 100_000_000
# The page's own process has everything else to read as well.
_CHILDS_SHARE = 0.7


def start_reading(runs: Sequence[RunFolder], points: int) -> Callable[[], list[Curves]]:
    """Gives a function that waits for each run's curves, thinned to about `points` points."""
    here = partial(read_all, runs, points)
    paths = (run.metrics_path for run in runs)
    if len(runs) < 2 or sum(p.stat().st_size for p in paths if p.exists()) < _MUCH_BYTES:
        return here
    child, split = Child(f"{__name__}_process"), int(_CHILDS_SHARE * len(runs))
    theirs, ours = runs[:split], runs[split:]
    with suppress(*GONE):
        child.connection.send(([run.path for run in theirs], points))

    def wait() -> list[Curves]:
        try:
            last = read_all(ours, points)
            first: list[Curves] = child.connection.recv()
        except GONE:
            first = read_all(theirs, points)
        finally:
            child.stop()
        return first + last

    return wait


def read_all(runs: Sequence[RunFolder], points: int) -> list[Curves]:
    return [curves_of(run.read_curves(SIGNALS, named=True), points) for run in runs]
