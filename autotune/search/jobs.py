"""One stretch of work on a run: what the sweep asks for, and how a worker carries it out."""

import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Literal

from autotune.config.run_config import RunConfig
from autotune.pilot.actions import plain_note
from autotune.run.protocols import Run
from autotune.store.lock import is_locked, locked
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.errors import InputError
from trainer.signals import Signals

_REPORT_EVERY_S = 0.5
_WAIT_S = 0.1
_LOCK_WAIT_S = 60

End = Literal["finished", "paused", "lost", "refused", "disk_full"]
"""`finished` left a result, if only a failed one. After the others, the run can go on."""


@dataclass(frozen=True)
class Job:
    config: RunConfig = field(repr=False)
    folder: RunFolder
    trial: int | None = None
    """`None` for a confirmation run."""
    pause_at: float | None = None
    """Pause at the first validation from this share of the run on."""
    probe: bool = False
    """Try the reward on a few responses first, and refuse the whole sweep if it cannot work."""
    lost: str | None = None
    """Why the process that had this job before is gone."""


@dataclass(frozen=True)
class Order:
    """What a job is to do in place of its next steps."""

    kind: Literal["wait", "pause", "prune"]
    reason: str | None = None


@dataclass(frozen=True)
class Progress:
    step: int = 0
    total_steps: int | None = None
    seconds: float = 0.0
    """Since the job's last report."""
    validated: Signals | None = None
    end: End | None = None
    reason: str | None = None
    lines: tuple[str, ...] = ()
    """What the probe has to say."""
    rewards: tuple[float, float] | None = None
    """The lowest and the highest reward that the probe saw."""


def probe(config: RunConfig) -> Progress:
    from trainer.inputs import probe as probing

    try:
        seen = probing.probe(config)
    except InputError as error:
        return Progress(end="refused", reason=str(error))
    return Progress(lines=seen.lines, rewards=seen.rewards)


class Execution:
    """Runs a job in short slices, so that an order never waits for more than one step."""

    def __init__(self, job: Job, probe: Callable[[RunConfig], Progress] = probe) -> None:
        self._job, self._probe = job, probe
        self._stack = ExitStack()
        self._run: Run | None = None
        self._step = self._validated_step = 0

    def advance(self, order: Order | None = None) -> Progress:
        start = time.monotonic()
        try:
            progress = self._open() if self._run is None else self._continue(self._run, order)
        except Exception as error:
            progress = self._failure(error)
        total_steps = self._run.total_steps if self._run else None
        if progress.end:
            self.close()
        seconds = time.monotonic() - start
        return replace(progress, step=self._step, total_steps=total_steps, seconds=seconds)

    def close(self) -> None:
        self._run = None
        self._stack.close()

    def _open(self) -> Progress:
        from autotune.verbs.opening import open_run

        job = self._job
        # A worker of a sweep that was killed may take a moment to notice.
        deadline = time.monotonic() + _LOCK_WAIT_S
        while is_locked(job.folder.path) and time.monotonic() < deadline:
            time.sleep(0.1)
        self._stack.enter_context(locked(job.folder.path))
        if job.folder.final_result():
            return Progress(end="finished")
        progress = self._probe(job.config) if job.probe else Progress()
        if not progress.end:
            self._run = self._stack.enter_context(closing(open_run(job.config, job.folder)))
            for signals in job.folder.read_metrics():
                self._note(signals)
            if job.lost:
                seen = f"its process was lost ({job.lost}); went on from step {self._step}"
                job.folder.append_incident(plain_note("worker_lost", self._step, seen))
        return progress

    def _continue(self, run: Run, order: Order | None) -> Progress:
        deadline = time.monotonic() + _REPORT_EVERY_S
        if order and order.kind == "wait":
            time.sleep(_WAIT_S)
            return Progress()
        if order and order.kind == "prune":
            run.finish(pruned=order.reason)
            return Progress(end="finished")
        if order or self._reached_pause(run):
            run.checkpoint()
            return Progress(end="paused")
        while (signals := run.advance()) is not None:
            self._note(signals)
            if signals.score is not None:
                return Progress(validated=signals)
            if time.monotonic() > deadline:
                return Progress()
        run.finish()
        return Progress(end="finished")

    def _note(self, signals: Signals) -> None:
        self._step = signals.step
        if signals.score is not None:
            self._validated_step = signals.step

    def _reached_pause(self, run: Run) -> bool:
        share = self._job.pause_at
        if share is None or self._step >= run.total_steps:
            return False
        return self._validated_step >= step_at(share, run.total_steps)

    def _failure(self, error: Exception) -> Progress:
        traceback.print_exception(error)
        folder, result = self._job.folder, RunResult.of_error(error, self._step)
        if result.outcome == "disk_full":
            return Progress(end="disk_full", reason=result.reason)
        try:
            if folder.final_result() is None:
                folder.write_result(result)
        except OSError as unwritten:
            return Progress(end="disk_full", reason=RunResult.of_error(unwritten, 0).reason)
        return Progress(end="finished", reason=result.reason)


def step_at(share: float, total_steps: int) -> int:
    return max(1, int(share * total_steps + 1e-9))
