"""Run every kind with and without the watchdog, and write reports/kinds.json.

It resumes; delete benchmarks/.work/kinds/outcomes to start again. `--kinds` reports only those
kinds; the other options write no report.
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
from benchmarks.kinds.runs import ARMS, Outcome, outcome

REPORT = Path(__file__).parents[2] / "reports" / "kinds.json"
_KINDS = {kind.name: kind for kind in (*in_sight.KINDS, *held_out.KINDS)}
_TUNING_SEEDS = (100, 101)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kinds", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=list(_KINDS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--set", type=json.loads, default={}, help="further settings, as JSON")
    parser.add_argument("--keep", type=Path, help="make the runs anew, in this folder")
    parser.add_argument("--scan", action="store_true", help="try a third of each rate, and 3 times")
    given = parser.parse_args()
    switch_off_telemetry()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    figures = {}
    for kind in (_KINDS[name] for name in given.kinds):
        if given.scan:
            _scan(kind, given.seeds or _TUNING_SEEDS)
            continue
        runs: dict[str, list[Outcome]] = {arm: [] for arm in given.arms}
        for arm in given.arms:
            for seed in given.seeds or range(kind.seeds):
                runs[arm].append(made := outcome(kind, arm, seed, given.set, given.keep))
                _show(f"{kind.name} {arm} {seed}", made)
        if "off" in runs:
            figures[kind.name] = _figures(kind, runs)
    if given.arms == list(ARMS) and not (given.seeds or given.set or given.keep or given.scan):
        REPORT.write_text(json.dumps(figures, indent=1) + "\n")
        _print_table(figures)


def _scan(kind: Kind, seeds: tuple[int, ...]) -> None:
    for lr in (kind.lr / 3, kind.lr, kind.lr * 3):
        for seed in seeds:
            _show(f"{kind.name} {lr:.2g} {seed}", outcome(kind, "off", seed, {"actor.lr": lr}))


def _show(label: str, run: Outcome) -> None:
    acted = {incident: n for incident, n in run.incidents.items() if not incident.endswith(" note")}
    health = "healthy" if run.result["healthy"] else "UNHEALTHY"
    print(
        f"{label}: gold {run.start:.3f} -> {run.gold:.3f}, {health}, returned step "
        f"{run.result['returned_step']}, {run.cpu_seconds:.0f} s {acted} {run.samples[:2]}",
        flush=True,
    )


def _figures(kind: Kind, runs: dict[str, list[Outcome]]) -> dict[str, object]:
    """Each arm's gain in gold, also as a share of `off`'s, paired by seed."""
    unguarded = fmean(run.gain for run in runs["off"])
    arms = {
        arm: {
            "gain": interval([run.gain for run in made]),
            "kept": interval(
                [1 + (a.gain - b.gain) / unguarded for a, b in zip(made, runs["off"], strict=True)]
            ),
            "rolled_back": sum(run.rolled_back for run in made),
            "called_unhealthy": sum(not run.result["healthy"] for run in made),
            "samples": made[0].samples,
        }
        for arm, made in runs.items()
    }
    start = round(runs["off"][0].start, 3)
    return {"held_out": kind in held_out.KINDS, "lr": kind.lr, "start": start, **arms}


def _print_table(figures: dict[str, dict]) -> None:
    print("| Kind | Seeds | Start | Gain, `off` | Kept, `auto` | Alarms | Kept at 30× |")
    print("|---" * 7 + "|")
    for name, kind in figures.items():
        off, auto, hot = (kind[arm] for arm in ARMS)
        print(
            f"| `{name}` | {off['gain']['seeds']} | {kind['start']:.2f} "
            f"| {off['gain']['mean']:.2f} | {_share(auto['kept'])} "
            f"| {auto['rolled_back']} rolled back, "
            f"{auto['called_unhealthy']} unhealthy | {_share(hot['kept'])} |"
        )


def _share(kept: dict) -> str:
    margin = "" if kept["margin"] is None else f" ± {100 * kept['margin']:.0f}"
    return f"{100 * kept['mean']:.0f}{margin}%"


if __name__ == "__main__":
    main()
