"""The runs of one kind that are compared with each other, seed by seed."""

from collections.abc import Mapping
from functools import cache
from statistics import fmean

from benchmarks.kinds.kind import Kind
from benchmarks.kinds.runs import Outcome, outcome

ARMS = ("guarded", "defaults", "hot")
CHOOSING_SEEDS = range(100, 102)
_HOT = 30


def unguarded(kind: Kind, lr: float, seed: int) -> Outcome:
    """No design changes these runs, so they are made once."""
    values = {"algorithm": kind.algorithm, "actor.lr": lr, "watchdog.mode": "off"}
    return outcome(kind, seed, values, "unguarded")


@cache
def grid(kind: Kind) -> dict[float, float]:
    """The gain at each of three fixed learning rates, on seeds that are never reported."""
    rates = (float(f"{kind.middle_lr * factor:.1g}") for factor in (1 / 3, 1, 10 / 3))
    return {lr: fmean(unguarded(kind, lr, seed).gain for seed in CHOOSING_SEEDS) for lr in rates}


def best_lr(kind: Kind) -> float:
    return max(grid(kind), key=grid(kind).__getitem__)


def watched(kind: Kind, arm: str, seed: int, design: str, extra: Mapping[str, object]) -> Outcome:
    if arm != "defaults":
        lr = best_lr(kind) * (_HOT if arm == "hot" else 1)
        values = {"algorithm": kind.algorithm, "actor.lr": lr}
    elif "task" in kind.task().values:  # A built-in task has settings of its own to take back.
        values = {"algorithm": "grpo", "actor.lr": "auto"}
    else:
        values = {}
    return outcome(kind, seed, {**values, **extra}, design)
