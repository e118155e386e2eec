"""`make bench-mirror`: CPU time to mirror made-up runs, thinned and with every point."""

import random
import sqlite3
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

from autotune.process.telemetry import switch_off_telemetry
from autotune.report.overview import read_overview
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.signals import MEASURES, Signals

_METRICS = [name for name in MEASURES if name not in ("score", "healthy")][:24]


def cost_s(folder: Path, steps: int) -> float:
    """Of the last sync, with its report. Making the database costs the same for any run."""
    from autotune.report.mirrors.mlflow_database import database_path
    from autotune.report.mirrors.to_mlflow import MlflowMirror

    run, draw = RunFolder(folder), random.Random(0)
    run.write_config(f"steps: {steps}\n")
    for step in range(steps + 1):
        values = {name: abs(draw.gauss(1, 0.1)) for name in _METRICS}
        run.append_metrics(replace(Signals(step, step), **values))
    run.write_result(RunResult(status="completed", healthy=True, steps=steps))
    mirror = MlflowMirror(run)
    began = time.process_time()
    mirror.sync(read_overview(run), last=True)
    seconds = time.process_time() - began
    with closing(sqlite3.connect(database_path(run))) as database:
        (points,) = database.execute("SELECT COUNT(*) FROM metrics").fetchone()
    print(f"{steps:,} steps: {points:,} points, {seconds:.1f} s", flush=True)
    return seconds


def main() -> None:
    switch_off_telemetry()
    with tempfile.TemporaryDirectory() as scratch:
        thinned = cost_s(Path(scratch, "thinned"), 10_000)
        cost_s(Path(scratch, "long"), 100_000)
        with mock.patch("autotune.report.mirrors.to_mlflow._WHOLE_STEPS", 10_001):
            whole = cost_s(Path(scratch, "whole"), 10_000)
    print(f"Thinning makes 10,000 steps {whole / thinned:.1f} times cheaper.")


if __name__ == "__main__":
    main()
