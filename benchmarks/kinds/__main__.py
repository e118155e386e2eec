"""Run every kind with and without the watchdog, and write reports/kinds.json.

It resumes; delete benchmarks/.work/kinds/outcomes to start again. `--kinds` keeps the other kinds'
results; the other options write no report.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import torch
from transformers.utils import logging

from autotune.telemetry import switch_off_telemetry
from benchmarks.autopilot.figures import interval
from benchmarks.kinds import held_out, in_sight
from benchmarks.kinds.kind import Kind
from benchmarks.kinds.runs import ARMS, GRID, Outcome, outcome

REPORT = Path(__file__).parents[2] / "reports" / "kinds.json"
_KINDS = {kind.name: kind for kind in (*in_sight.KINDS, *held_out.KINDS)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kinds", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=list(_KINDS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--set", type=json.loads, default={}, help="further settings, as JSON")
    parser.add_argument("--keep", type=Path, help="make the runs anew, in this folder")
    given = parser.parse_args()
    switch_off_telemetry()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    figures = {}
    for kind in (_KINDS[name] for name in given.kinds):
        runs: dict[str, list[Outcome]] = {arm: [] for arm in given.arms}
        for arm in given.arms:
            for seed in given.seeds or range(kind.seeds):
                runs[arm].append(made := outcome(kind, arm, seed, given.set, given.keep))
                _show(f"{kind.name} {arm} {seed}", made)
        if "off" in runs:
            figures[kind.name] = _figures(kind, runs)
    if given.arms == list(ARMS) and not (given.seeds or given.set or given.keep):
        figures = (json.loads(REPORT.read_text()) if REPORT.exists() else {}) | figures
        REPORT.write_text(json.dumps(figures, indent=1) + "\n")
        _print_table(figures)


def _show(label: str, run: Outcome) -> None:
    acted = {incident: n for incident, n in run.incidents.items() if not incident.endswith(" note")}
    health = "healthy" if run.result["healthy"] else "UNHEALTHY"
    print(
        f"{label}: gold {run.start:.3f} -> {run.gold:.3f}, {health}, returned step "
        f"{run.result['returned_step']}, {run.cpu_seconds:.0f} s {acted} {run.samples[:2]}",
        flush=True,
    )


def _figures(kind: Kind, runs: dict[str, list[Outcome]]) -> dict[str, object]:
    """Each arm's gain in gold, also as a share of `off`'s; `found`'s, of the best of the grid."""
    best = max(runs.keys() & GRID, key=lambda arm: fmean(run.gain for run in runs[arm]))
    arms = {
        arm: {
            "gain": interval([run.gain for run in made]),
            "kept": _kept(made, runs[best if arm == "found" else "off"]),
            "rolled_back": sum(run.rolled_back for run in made),
            "called_unhealthy": sum(not run.result["healthy"] for run in made),
            "samples": made[0].samples,
        }
        for arm, made in runs.items()
    }
    about = {"held_out": kind in held_out.KINDS, "lr": kind.lr, "best_of_grid": best}
    return {**about, "start": round(runs["off"][0].start, 3), **arms}


def _kept(runs: list[Outcome], others: list[Outcome]) -> dict:
    """Paired by seed."""
    whole = fmean(other.gain for other in others)
    return interval([1 + (a.gain - b.gain) / whole for a, b in zip(runs, others, strict=True)])


def _print_table(figures: dict[str, dict]) -> None:
    print("| Kind | Seeds | Start | Gain, `off` | Guarded | Alarms | At 30× | `actor.lr: auto` |")
    print("|---" * 8 + "|")
    for name, kind in figures.items():
        off, auto, hot, found = (kind[arm] for arm in ("off", "auto", "hot", "found"))
        print(
            f"| `{name}` | {off['gain']['seeds']} | {kind['start']:.2f} "
            f"| {off['gain']['mean']:.2f} | {_share(auto['kept'])} "
            f"| {auto['rolled_back']} rolled back, {auto['called_unhealthy']} unhealthy "
            f"| {_share(hot['kept'])} | {_share(found['kept'])} of `{kind['best_of_grid']}` |"
        )


def _share(kept: dict) -> str:
    margin = "" if kept["margin"] is None else f" ± {100 * kept['margin']:.0f}"
    return f"{100 * kept['mean']:.0f}{margin}%"


if __name__ == "__main__":
    main()
