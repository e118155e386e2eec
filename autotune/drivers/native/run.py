"""A run of our own trainer that outlives its process, and its workers."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from autotune.config.run_config import RunConfig
from autotune.drivers.native.flight import Flight
from autotune.drivers.native.landing import land
from autotune.drivers.notify import Event, notify
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.config import TrainerConfig
from trainer.errors import InputError, WorkerLost
from trainer.interface import Learner
from trainer.signals import Signals

T = TypeVar("T")
Builder = Callable[[TrainerConfig], Learner[Any, Any]]


class OwnRun:
    def __init__(self, config: RunConfig, folder: RunFolder, build: Builder) -> None:
        self._config, self._folder, self._build = config, folder, build
        self._learner: Learner[Any, Any] | None = None
        self._flight: Flight | None = None
        self._losses: list[str] = []
        self._saved_at = time.monotonic()
        self._reached = self._saved_step = 0
        try:
            self._reached, self.total_steps = self._do(lambda f: (f.step, f.learner.total_steps))
        except BaseException:
            self.close()
            raise
        self._saved_step = self._reached

    @property
    def state_bytes(self) -> int:
        return self._do(lambda flight: flight.learner.snapshot_bytes)

    def advance(self) -> Signals | None:
        return self._do(self._advance)

    def checkpoint(self) -> None:
        self._do(self._checkpoint)

    def finish(self, pruned: str | None = None) -> RunResult:
        return self._do(lambda flight: land(flight, pruned))

    def close(self) -> None:
        learner, self._learner, self._flight = self._learner, None, None
        if learner is not None:
            learner.close()

    def _advance(self, flight: Flight) -> Signals | None:
        if flight.over:
            return None
        signals = flight.advance()
        self._reached = flight.step
        every = self._config.checkpoint
        due = (
            flight.step - self._saved_step >= every.every_steps
            or time.monotonic() - self._saved_at >= every.every_seconds
        )
        if due and not flight.over and not flight.retrying:
            try:
                self._checkpoint(flight)
            except (WorkerLost, InputError):
                raise
            except Exception as error:
                # A full disk, in any library's words. The last checkpoint still stands.
                flight.record("checkpoint", f"a checkpoint could not be written ({error}); went on")
                self._saved_step, self._saved_at = flight.step, time.monotonic()
        return signals

    def _checkpoint(self, flight: Flight) -> None:
        while flight.retrying:
            flight.advance()
        flight.checkpoint()
        self._reached = self._saved_step = flight.step
        self._saved_at = time.monotonic()

    def _do(self, work: Callable[[Flight], T]) -> T:
        """Run `work`, from the last checkpoint again each time that a worker is lost."""
        with self._recording_failure():
            while True:
                try:
                    return work(self._flight or self._start())
                except WorkerLost as error:
                    if len(self._losses) >= self._config.parallel.max_restarts:
                        raise
                    self._losses.append(f"a worker was lost after step {self._reached} ({error})")
                    self.close()

    def _start(self) -> Flight:
        self._learner = self._build(self._config)
        flight = self._flight = Flight(self._learner, self._config, self._folder)
        if self._losses:
            restarts = f"restart {len(self._losses)} of {self._config.parallel.max_restarts}"
            flight.record(
                "worker_lost", f"{self._losses[-1]}; went on from step {flight.step}, {restarts}"
            )
        # The caller has seen these steps already, and `step` never rewinds.
        while flight.step < self._reached and not flight.over:
            flight.advance()
        return flight

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            result = RunResult.of_error(error, self._reached)
            # A full disk must not hide the error that it caused.
            with contextlib.suppress(OSError):
                self._folder.write_result(result)
            text = f"The run failed: {result.reason}"
            event = Event("end", str(self._folder.path), self._reached, text)
            notify(self._config.notify, event)
            raise
