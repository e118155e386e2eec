"""Run the autopilot benchmark, print its tables and write reports/autopilot.json."""

import argparse
import json
import platform
import shutil
from pathlib import Path
from statistics import fmean

import torch

from autotune.store.run_records import versions
from benchmarks.autopilot import cells, flying
from benchmarks.autopilot.figures import BEST_CHECKPOINT, Figures
from benchmarks.autopilot.overhead import overhead

REPORT = Path(__file__).parents[2] / "reports" / "autopilot.json"
_COLUMNS = ("off", BEST_CHECKPOINT, "table", "auto", "early_stop", "weights_only")
_TIMED = (("arithmetic", "ppo", 3), ("arithmetic", "grpo", 3), ("sentiment", "ppo", 1))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autopilot", description=__doc__)
    parser.add_argument("--fresh", action="store_true", help="discard the runs already made")
    parser.add_argument("--scan", action="store_true", help="only look for the best rates")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.fresh:
        shutil.rmtree(flying.WORK, ignore_errors=True)
    if arguments.scan:
        scan()
        return
    plan, outcomes = list(cells.plan()), {}
    for cell in plan:
        outcomes[cell] = flying.outcome(cell)
        print(f"{len(outcomes)}/{len(plan)} {cell}: {outcomes[cell].gain:+.3f}", flush=True)
    publish(outcomes)


def publish(outcomes: dict[cells.Cell, flying.Outcome]) -> None:
    report = {
        "machine": f"{platform.machine()} CPU, one thread",
        "versions": versions(),
        "runs": len(outcomes),
        "cpu_minutes": round(sum(o.cpu_seconds for o in outcomes.values()) / 60, 1),
        **Figures(outcomes).report(),
        "step_time": {
            f"{task} {algorithm}": overhead(task, algorithm, range(seeds))
            for task, algorithm, seeds in _TIMED
        },
    }
    REPORT.write_text(json.dumps(report, indent=1) + "\n")
    print_table(report.pop("rows"))
    print(json.dumps(report, indent=1))


def print_table(rows: list[dict]) -> None:
    print(f"| Task | Scenario | {' | '.join(_COLUMNS)} |\n|{'---|' * (2 + len(_COLUMNS))}")
    for row in rows:
        shown = " | ".join(_shown(row[arm]) if arm in row else "" for arm in _COLUMNS)
        print(f"| {row['task']}, {row['algorithm'].upper()} | {row['scenario']} | {shown} |")


def scan() -> None:
    for (task, algorithm), best in cells.BEST_LR.items():
        for lr in (best / 2, best, best * 2):
            runs = (
                cells.Cell(task, algorithm, "tuned", "off", seed, (("actor.lr", lr),))
                for seed in cells.TUNING_SEEDS
            )
            gain = fmean(flying.outcome(cell).gain for cell in runs)
            print(f"{task} {algorithm} {lr:g}: {gain:+.3f}", flush=True)


def _shown(figure: dict) -> str:
    failed = f" ({figure['failed']} failed)" if figure["failed"] else ""
    return f"{figure['mean']:.2f} ± {figure['margin'] or 0:.2f}{failed}"


if __name__ == "__main__":
    main()
