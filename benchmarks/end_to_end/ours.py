"""`autotune train` as a user starts it, timed from the first import to the last file."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from benchmarks.end_to_end.tasks import tested
from benchmarks.kinds.kind import Task

ROOT = Path(__file__).parents[2]
MAIN = "from autotune.cli.main import main; main()"


def timed(code: str, *arguments: str, source: Path = ROOT) -> float:
    """The CPU time of a new Python process, with one thread, and of its children."""
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-Pc", code, *arguments]
    subprocess.run(command, check=True, capture_output=True, env=environment)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def train(task: Task, values: Mapping[str, object], source: Path = ROOT) -> dict[str, float]:
    """Like TRL here, it reports to no tracker."""
    keys = [f"{key}={value}" for key, value in {**task.values, **values, "tracking": []}.items()]
    with tempfile.TemporaryDirectory() as scratch:
        seconds = timed(MAIN, "train", *keys, "--out", scratch, source=source)
        folder = Path(scratch)
        returned = json.loads((folder / "result.json").read_text())["returned_step"]
        steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        idle = fmean(step["no_signal_groups"] for step in steps if "no_signal_groups" in step)
        test = tested(task, folder / "model" if returned else task.model)
    return {"seconds": seconds, "test": test, "no_signal_groups": idle}
