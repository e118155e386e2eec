"""Run one half of the kinds with and without the watchdog, and write reports/kinds.json.

It resumes. The unguarded runs are kept for good; name a new `--design` to make the others again.
Only a whole half, with no other option, is written to the report.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers.utils import logging

from autotune.process.telemetry import switch_off_telemetry
from benchmarks.kinds import arms, figures, open_half, sealed_half
from benchmarks.kinds.runs import Outcome

REPORT = Path(__file__).parents[2] / "reports" / "kinds.json"
_HALVES = {"open": open_half.KINDS, "sealed": sealed_half.KINDS}
_SEEDS = {"open": range(3), "sealed": range(5)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kinds", description=__doc__)
    parser.add_argument("half", choices=_HALVES, nargs="?", default="open")
    parser.add_argument("--design", default="current", help="the name to keep guarded runs under")
    parser.add_argument("--kinds", nargs="+")
    parser.add_argument("--arms", nargs="*", choices=arms.ARMS, default=arms.ARMS)
    parser.add_argument("--seeds", nargs="*", type=int)
    parser.add_argument("--set", type=json.loads, default={}, help="further settings, as JSON")
    given = parser.parse_args()
    switch_off_telemetry()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    made = {}
    for kind in _HALVES[given.half]:
        if given.kinds and kind.name not in given.kinds:
            continue
        print(kind.name, {lr: round(gain, 3) for lr, gain in arms.grid(kind).items()}, flush=True)
        runs = made[kind] = {arm: [] for arm in ("unguarded", *given.arms)}
        for seed in _SEEDS[given.half] if given.seeds is None else given.seeds:
            runs["unguarded"].append(arms.unguarded(kind, arms.best_lr(kind), seed))
            for arm in given.arms:
                runs[arm].append(arms.watched(kind, arm, seed, given.design, given.set))
            for arm, own in runs.items():
                _show(f"  {arm} {seed}", own[-1])
    if given.seeds == []:
        return
    print(figures.table(report := figures.of_half(made)))
    if given.arms == arms.ARMS and not (given.kinds or given.seeds or given.set):
        halves = json.loads(REPORT.read_text()) if REPORT.exists() else {}
        halves = {half: halves[half] for half in _HALVES if half in halves} | {given.half: report}
        REPORT.write_text(json.dumps(halves, indent=1) + "\n")


def _show(label: str, run: Outcome) -> None:
    acted = {incident: n for incident, n in run.incidents.items() if not incident.endswith(" note")}
    health = "healthy" if run.result["healthy"] else "UNHEALTHY"
    print(
        f"{label}: gold {run.start:.3f} -> {run.gold:.3f}, {health}, returned step "
        f"{run.result['returned_step']}, {run.cpu_seconds:.1f} s {acted}",
        flush=True,
    )


if __name__ == "__main__":
    main()
