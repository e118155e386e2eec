"""`python -m benchmarks.search`. It resumes; delete benchmarks/.work/search to start again."""

import argparse
import json
import os
import statistics
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from autotune.config.loading import with_values
from autotune.config.run_config import RunConfig
from autotune.search.confirmation import interval
from autotune.store.run_records import versions
from autotune.telemetry import switch_off_telemetry
from benchmarks.search import arms

SWEEP_SEEDS = range(5)
FRESH_SEEDS = range(1000, 1004)
REPORT = Path(__file__).parents[2] / "reports" / "search.json"
UNAIDED = "ours_rerun_unaided"


def main() -> None:
    everything = [*arms.PEERS, *arms.OURS, UNAIDED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=everything, default=everything)
    chosen = parser.parse_args().arms
    switch_off_telemetry()
    sweeps = {arm: [_sweep(arm, seed) for seed in SWEEP_SEEDS] for arm in chosen}
    summaries = {arm: _summary(rows, sweeps) for arm, rows in sweeps.items()}
    for arm, summary in summaries.items():
        print(arm, json.dumps(summary))
    if chosen == everything:
        report = {"arms": summaries, "sweeps": sweeps, "versions": versions()}
        REPORT.write_text(json.dumps(report, indent=1) + "\n")


def _sweep(arm: str, seed: int) -> dict:
    outcome = arms.search("ours" if arm == UNAIDED else arm, seed)
    config = arms.unaided(outcome) if arm == UNAIDED else outcome.config
    row = {
        "seed": seed,
        "trials": outcome.trials,
        "steps": outcome.steps,
        "validation_score": _rounded(outcome.score or 0.0),
        "fresh_test_score": _rounded(_remeasure(config)),
        "winner": outcome.params,
    }
    print(arm, json.dumps(row), flush=True)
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
