"""How far a folder has come, read again and again while it is being written."""

import statistics
import time
from dataclasses import dataclass

from autotune.report.configs import read_settings
from autotune.report.overview import Folder, Overview, read_overview
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder


@dataclass(frozen=True)
class RunProgress:
    run: RunFolder
    label: str
    total_steps: int | None
    step: int | None = None
    """`None` while the models load."""
    reward: float | None = None
    score: float | None = None
    kl: float | None = None


@dataclass(frozen=True)
class FolderProgress:
    overview: Overview
    running: list[RunProgress]
    reruns_done: int
    elapsed_s: float
    left_s: float | None


class Watcher:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._started = time.monotonic()
        self._first_step: tuple[float, int] | None = None

    def poll(self) -> FolderProgress:
        overview = read_overview(self._folder)
        running = [
            read_progress(overview.run(trial), overview.label(trial))
            for trial in overview.trials
            if trial.state == "running"
        ]
        reruns = self._folder.reruns() if isinstance(self._folder, StudyFolder) else []
        results = {run: run.read_result() for run in reruns}
        running += [
            read_progress(run, f"rerun {run.path.name}") for run in reruns if not results[run]
        ]
        rerun_steps = [result.steps for result in results.values() if result]
        done = sum(t.steps for t in overview.ended) + sum(run.step or 0 for run in running)
        to_go = _steps_to_go(overview, running, len(reruns))
        stepping = self._first_step or any(run.step for run in running)
        left_s = self._time_left(done + sum(rerun_steps), to_go) if stepping else None
        elapsed_s = time.monotonic() - self._started
        return FolderProgress(overview, running, len(rerun_steps), elapsed_s, left_s)

    def _time_left(self, done: int, to_go: float | None) -> float | None:
        """Steps to go, at the pace since the first step, which includes loading and testing."""
        now = time.monotonic()
        if self._first_step is None or done < self._first_step[1]:
            self._first_step = now, done
        since, done_then = self._first_step
        if to_go is None or done - done_then < 2:
            return None
        return to_go * (now - since) / (done - done_then)


def read_progress(run: RunFolder, label: str) -> RunProgress:
    settings, curves = read_settings(run), run.read_curves(("step", "reward", "score", "kl"))
    steps = None if settings.get("epochs") else settings.get("steps")
    total = steps if isinstance(steps, int) else None
    latest = {name: values[-1] for name, (_, values) in curves.items()}
    step = int(latest.pop("step")) if curves else None
    return RunProgress(run, label, total, step, **latest)


def _steps_to_go(overview: Overview, running: list[RunProgress], reruns: int) -> float | None:
    totals = [run.total_steps for run in running if run.total_steps]
    if not totals or len(totals) < len(running):
        return None
    # Pruning shortens trials, so those to come are expected to be as long as those before.
    sampled = [t.steps for t in overview.ended if t.baseline is None and t.state != "failed"]
    typical = statistics.fmean(sampled or totals)
    waiting = max(overview.asked - len(overview.trials), 0)
    reruns_waiting = max(overview.manifest.reruns - reruns, 0) if overview.manifest else 0
    current = sum(max((run.total_steps or 0) - (run.step or 0), 0) for run in running)
    return current + waiting * typical + reruns_waiting * max(totals)
