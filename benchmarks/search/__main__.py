"""`python -m benchmarks.search`. It resumes; delete benchmarks/.work/search to start again."""

import argparse
import json
import os
import statistics
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from autotune.config.loading import with_values
from autotune.config.run_config import RunConfig
from autotune.process.telemetry import switch_off_telemetry
from autotune.search.confirmation import interval
from autotune.store.run_records import versions
from benchmarks.search import arms

SWEEP_SEEDS = {"arithmetic": range(5), "verbs": range(3)}
FRESH_SEEDS = range(1000, 1004)
REPORT = Path(__file__).parents[2] / "reports" / "search.json"
UNAIDED = {"ours_rerun_unaided": arms.OURS, "ours_lr_auto_rerun_unaided": arms.OURS_AUTO}
_ARMS = [*arms.PEERS, arms.OURS, arms.OURS_AUTO, *UNAIDED, arms.ONE_RUN]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=SWEEP_SEEDS, default=list(SWEEP_SEEDS))
    parser.add_argument("--arms", nargs="+", choices=_ARMS, default=_ARMS)
    given, report = parser.parse_args(), {}
    switch_off_telemetry()
    for task in given.tasks:
        chosen = [arm for arm in given.arms if arm != "random" or task == "arithmetic"]
        sweeps = {arm: [_sweep(task, arm, seed) for seed in SWEEP_SEEDS[task]] for arm in chosen}
        summaries = {arm: _summary(rows, sweeps) for arm, rows in sweeps.items()}
        for arm, summary in summaries.items():
            print(task, arm, json.dumps(summary), flush=True)
        report[task] = {"arms": summaries, "sweeps": sweeps}
    if given.arms == _ARMS and given.tasks == list(SWEEP_SEEDS):
        REPORT.write_text(json.dumps(report | {"versions": versions()}, indent=1) + "\n")


def _sweep(task: str, arm: str, seed: int) -> dict:
    outcome = arms.search(task, UNAIDED.get(arm, arm), seed)
    config = arms.unaided(outcome) if arm in UNAIDED else outcome.config
    row = {
        "seed": seed,
        "trials": outcome.trials,
        "steps": outcome.steps,
        "validation_score": _rounded(outcome.score or 0.0),
        "fresh_test_score": _rounded(_remeasure(config)),
        "winner": outcome.params,
    }
    print(task, arm, json.dumps(row), flush=True)
    return row


def _remeasure(config: RunConfig | None) -> float:
    """The mean test score on fresh seeds. A failed run, or no winner at all, scores zero."""
    if config is None:
        return 0.0
    results = [arms.measure(with_values(config, {"seed": seed})) for seed in FRESH_SEEDS]
    return statistics.fmean(result.test_score or 0.0 for result in results)


def _summary(rows: list[dict], sweeps: dict[str, list[dict]]) -> dict:
    summary = {
        name: _rounded(statistics.fmean(row[name] for row in rows))
        for name in ("trials", "steps", "validation_score", "fresh_test_score")
    }
    scores = [row["fresh_test_score"] for row in rows]
    summary |= {"worst": min(scores), "interval": list(map(_rounded, interval(scores)))}
    for peer in arms.PEERS:
        if peer in sweeps and sweeps[peer] is not rows:
            gaps = [a - b["fresh_test_score"] for a, b in zip(scores, sweeps[peer], strict=True)]
            summary[f"minus_{peer}"] = {
                "mean": _rounded(statistics.fmean(gaps)),
                "interval": list(map(_rounded, interval(gaps))),
            }
    return summary


def _rounded(number: float) -> float:
    return round(number, 3)


if __name__ == "__main__":
    main()
