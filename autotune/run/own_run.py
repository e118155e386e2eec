"""A run of our own trainer that outlives its process, and its workers."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from autotune.config.run_config import RunConfig
from autotune.run.loop import TrainingLoop
from autotune.run.supervisor import write_result
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.config import TrainerConfig
from trainer.errors import InputError, WorkerLost
from trainer.interface import Learner
from trainer.signals import Signals

T = TypeVar("T")
Builder = Callable[[TrainerConfig], Learner[Any, Any]]


class OwnRun:
    def __init__(
        self, config: RunConfig, folder: RunFolder, build: Builder, *, keep: bool = False
    ) -> None:
        """With `keep`, a finished run keeps a checkpoint that another can go on from."""
        self._keep = keep and config.checkpoint.save_model
        self._config, self._folder, self._build = config, folder, build
        self._learner: Learner[Any, Any] | None = None
        self._loop: TrainingLoop | None = None
        self._losses: list[str] = []
        self._saved_at = time.monotonic()
        self._reached = self._saved_step = 0
        try:
            self._reached, self.total_steps = self._do(lambda at: (at.step, at.learner.total_steps))
        except BaseException:
            self.close()
            raise
        self._saved_step = self._reached

    def advance(self) -> Signals | None:
        return self._do(self._advance)

    def checkpoint(self) -> None:
        self._do(self._checkpoint)

    def finish(self, pruned: str | None = None) -> RunResult:
        knobs = self._do(lambda loop: loop.learner.knobs)
        result = self._do(lambda loop: loop.finish(pruned, keep=self._keep))
        if self._keep and self._loop:
            try:
                self._loop.keep_for_later(knobs)
            except Exception as error:  # The result and the model stand without it.
                self._folder.checkpoints.remove()
                self._loop.supervisor.note(
                    "checkpoint", f"the last state could not be kept ({error})"
                )
        return result

    def close(self) -> None:
        learner, self._learner, self._loop = self._learner, None, None
        if learner is not None:
            learner.close()

    def _advance(self, loop: TrainingLoop) -> Signals | None:
        if not loop.over:
            loop.supervisor.steer(loop.supervisor.requests.pending())
        if loop.over:
            return None
        signals = loop.advance()
        self._reached = loop.step
        every = self._config.checkpoint
        due = (
            loop.step - self._saved_step >= every.every_steps
            or time.monotonic() - self._saved_at >= every.every_seconds
        )
        if due and not loop.over:
            try:
                self._checkpoint(loop)
            except (WorkerLost, InputError):
                raise
            except Exception as error:
                # A full disk, in any library's words. The last checkpoint still stands.
                loop.supervisor.note(
                    "checkpoint", f"a checkpoint could not be written ({error}); went on"
                )
                self._saved_step, self._saved_at = loop.step, time.monotonic()
        return signals

    def _checkpoint(self, loop: TrainingLoop) -> None:
        loop.checkpoint()
        self._reached = self._saved_step = loop.step
        self._saved_at = time.monotonic()

    def _do(self, work: Callable[[TrainingLoop], T]) -> T:
        """Run `work`, from the last checkpoint again each time that a worker is lost."""
        while True:
            try:
                return work(self._loop or self._start())
            except Exception as error:
                restarts = self._config.parallel.max_restarts
                if not isinstance(error, WorkerLost) or len(self._losses) >= restarts:
                    result = RunResult.of_error(error, self._reached)
                    with contextlib.suppress(OSError):  # A full disk must not hide its error.
                        write_result(self._config, self._folder, result)
                    raise
                self._losses.append(f"a worker was lost after step {self._reached} ({error})")
                self.close()

    def _start(self) -> TrainingLoop:
        self._learner = self._build(self._config)
        loop = self._loop = TrainingLoop(self._learner, self._config, self._folder)
        if self._losses:
            restarts = f"restart {len(self._losses)} of {self._config.parallel.max_restarts}"
            loop.supervisor.note(
                "worker_lost", f"{self._losses[-1]}; went on from step {loop.step}, {restarts}"
            )
        # The caller has seen these steps already, and `step` never rewinds.
        while loop.step < self._reached and not loop.over:
            loop.advance()
        return loop
