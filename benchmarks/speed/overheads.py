"""Time that is not training: answering `--help`, and going from one trial to the next."""

import json
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from autotune.store.study_folder import StudyFolder
from benchmarks.speed.workloads import Workloads

_AUTOTUNE = Path(sys.executable).with_name("autotune")
_STEPS = 2
_POLL_S = 0.02


def overheads(workloads: Workloads, gaps: int) -> dict[str, float]:
    between = _between_trials(workloads, gaps + 1)
    return {
        "help_seconds": median(_help_seconds() for _ in range(5)),
        "between_trials_seconds": median(between),
        "most_between_trials_seconds": max(between),
    }


def _help_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([_AUTOTUNE, "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


def _between_trials(workloads: Workloads, trials: int) -> list[float]:
    """In a real sweep of the quick start's models, from a trial's last step to the next's first.

    That includes saving the model and a few evaluations, so these are cut to two prompts.
    """
    space, study = workloads.scratch / "space.yaml", StudyFolder(workloads.scratch / "study")
    base = {"task": "sentiment", "steps": _STEPS, "eval.prompts": 2, "watchdog.mode": "off"}
    settings = {
        "base": base | {"model.device": workloads.device},
        "trials": trials,
        "baselines": [],
        "scheduler": "none",
        "resources": {"concurrent": 1, "cpus": 1},
        "parameters": {"actor.lr": {"low": 1e-6, "high": 1e-5}},
    }
    space.write_text(json.dumps(settings))
    runs = [study.run(number) for number in range(trials)]
    # When each trial's first and last steps were written.
    written: list[dict[int, float]] = [{} for _ in runs]
    with (
        (workloads.scratch / "sweep.log").open("w+") as log,
        subprocess.Popen(
            [_AUTOTUNE, "sweep", space, "--study", study.path], stdout=log, stderr=log
        ) as sweep,
    ):
        while sweep.poll() is None:
            for run, times in zip(runs, written, strict=True):
                if _STEPS not in times:
                    for signals in run.read_metrics():
                        times.setdefault(signals.step, time.perf_counter())
            time.sleep(_POLL_S)
        if sweep.returncode:
            log.seek(0)
            raise SystemExit(f"{log.read()}\nThe sweep failed, as above.")
    first_seconds = [
        next(s.step_seconds for s in run.read_metrics() if s.step == 1) for run in runs[1:]
    ]
    pairs = zip(pairwise(written), first_seconds, strict=True)
    return [later[1] - seconds - earlier[_STEPS] for (earlier, later), seconds in pairs]
