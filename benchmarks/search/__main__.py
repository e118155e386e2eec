"""`make bench-search`, into reports/search.json. It resumes."""

import json
import os
from pathlib import Path
from statistics import fmean, stdev

os.environ["OMP_NUM_THREADS"] = "1"

from autotune.config.loading import with_values
from autotune.process.telemetry import switch_off_telemetry
from autotune.store.run_records import versions
from benchmarks.search import arms

SWEEP_SEEDS, FRESH_SEEDS = range(2), range(1000, 1004)
REPORT = Path(__file__).parents[2] / "reports" / "search.json"


def _sweep(outcome: arms.Outcome) -> dict:
    """The winner's test scores on fresh seeds. A failed run, or no winner at all, scores zero."""
    configs = [outcome.config and with_values(outcome.config, {"seed": s}) for s in FRESH_SEEDS]
    tests = [(config and arms.measure(config).test_score) or 0.0 for config in configs]
    return {
        "trials": outcome.trials,
        "steps": outcome.steps,
        "winner": outcome.params,
        "tests": tests,
    }


def main() -> None:
    switch_off_telemetry()
    report: dict = {"versions": versions()}
    for task in arms.TASKS:
        found, tests = {}, {}
        for arm in (arms.tpe, arms.ours, arms.untuned):
            sweeps = [_sweep(arm(task, seed)) for seed in SWEEP_SEEDS]
            tests[arm] = [fmean(own) for own in zip(*(one["tests"] for one in sweeps), strict=True)]
            gaps = [a - b for a, b in zip(tests[arm], tests[arms.tpe], strict=True)]
            figures = {"test": fmean(tests[arm]), "minus_tpe": fmean(gaps)}
            figures["error"] = stdev(gaps) / len(gaps) ** 0.5
            print(task, arm.__name__, figures, [one["winner"] for one in sweeps], flush=True)
            found[arm.__name__] = figures | {"sweeps": sweeps}
        report[task] = found
    rounded = json.loads(json.dumps(report), parse_float=lambda text: float(f"{float(text):.3g}"))
    REPORT.write_text(json.dumps(rounded, indent=1) + "\n")


if __name__ == "__main__":
    main()
