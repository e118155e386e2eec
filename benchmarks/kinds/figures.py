"""From the runs of one half to its published figures."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from benchmarks.autopilot.figures import interval
from benchmarks.kinds import arms
from benchmarks.kinds.kind import Kind
from benchmarks.kinds.runs import Outcome

Runs = Mapping[str, Sequence[Outcome]]
"""By arm, each in the order of the seeds."""


def of_half(made: Mapping[Kind, Runs]) -> dict:
    watched = [arm for arm in next(iter(made.values())) if arm != "unguarded"]
    overall = {}
    for arm in watched:
        every = [run for runs in made.values() for run in runs[arm]]
        # The kinds are fixed, so each seed gives one measurement of their mean.
        by_seed = zip(*filter(None, (_kept(runs, arm) for runs in made.values())), strict=True)
        times = (_seconds(runs[arm]) / _seconds(runs["unguarded"]) for runs in made.values())
        overall[arm] = {
            "kept": interval(list(map(fmean, by_seed))),
            "runs": len(every),
            "rolled_back": sum(run.rolled_back for run in every),
            "cpu_time": round(math.exp(fmean(map(math.log, times))), 3),
        }
    kinds = {kind.name: _of_kind(kind, runs) for kind, runs in made.items()}
    return {"overall": overall, "kinds": kinds}


def table(report: dict) -> str:
    watched = list(report["overall"])
    lines = [f"| Kind | Best rate | Start | Unguarded gain | {' | '.join(watched)} |"]
    lines.append("|---" * (4 + len(watched)) + "|")
    for name, kind in report["kinds"].items():
        known = f"{kind['lr']:g} | {kind['start']:.2f} | {kind['unguarded']['gain']['mean']:.2f}"
        shares = " | ".join(
            _share(own["kept"]) if own["kept"] else f"gains {own['gain']['mean']:.2f}"
            for own in map(kind.get, watched)
        )
        lines.append(f"| `{name}` | {known} | {shares} |")
    overall = report["overall"].values()
    lines.append(f"| Mean | | | | {' | '.join(_share(arm['kept']) for arm in overall)} |")
    counts = (f"{arm['rolled_back']} of {arm['runs']}" for arm in overall)
    lines.append(f"| Rolled back | | | | {' | '.join(counts)} |")
    lines.append(f"| CPU time | | | | {' | '.join(str(arm['cpu_time']) for arm in overall)} |")
    return "\n".join(lines)


def _of_kind(kind: Kind, runs: Runs) -> dict:
    by_arm = {
        arm: {
            "gain": interval([run.gain for run in own]),
            "kept": interval(kept) if (kept := _kept(runs, arm)) else None,
            "rolled_back": sum(run.rolled_back for run in own),
            "called_unhealthy": sum(not run.result["healthy"] for run in own),
            "cpu_seconds": round(_seconds(own), 1),
            "samples": own[0].samples[:2],
        }
        for arm, own in runs.items()
    }
    grid = {f"{lr:g}": round(gain, 3) for lr, gain in arms.grid(kind).items()}
    about = {"public": kind.public, "algorithm": kind.algorithm, "grid": grid}
    return (
        about | {"lr": arms.best_lr(kind), "start": round(runs["unguarded"][0].start, 3)} | by_arm
    )


def _kept(runs: Runs, arm: str) -> list[float]:
    """For each seed, the share of the unguarded runs' mean gain; nothing if they gained none."""
    whole = fmean(run.gain for run in runs["unguarded"])
    pairs = zip(runs[arm], runs["unguarded"], strict=True)
    return [1 + (own.gain - other.gain) / whole for own, other in pairs if whole > 0]


def _seconds(runs: Sequence[Outcome]) -> float:
    return fmean(run.cpu_seconds for run in runs)


def _share(kept: dict) -> str:
    margin = "" if kept["margin"] is None else f" ± {100 * kept['margin']:.0f}"
    return f"{100 * kept['mean']:.0f}{margin}%"
