"""One launch of an outside trainer, as a stream of records that ends with a cause."""

import codecs
import math
import os
import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.config.run_config import RunConfig
from autotune.outside.command.placeholders import Filler
from autotune.outside.command.restarts import Restarts
from autotune.outside.logs.console import ConsoleParser
from autotune.process.reaper import reap
from autotune.process.redaction import file_mode
from trainer.child import GONE, Child
from trainer.signals import Signals

_QUOTED_CHARACTERS = 300
_CHUNK_BYTES = 1 << 16
_POLL_S = 0.05
_KILL_WAIT_S = 30
"""A process stuck in a driver call outlives SIGKILL, and must not hold us for ever."""


class TrainerLaunch:
    """Its output goes to a file, so it never waits for us, and nothing is lost if we die."""

    def __init__(self, config: RunConfig, restarts: Restarts, step: int, length: int) -> None:
        """`step` counts the attempts so far, and `length` is the trainer's own step to end at."""
        start, outside = restarts.points[-1], config.outside
        self._outside, self._start, self._length = outside, start, length
        self.checkpoint_dir, self._log = restarts.new_launch()
        self.offset = max(step, start.step) - start.policy_step
        """What turns the trainer's own step into ours."""
        self.policy_step = start.policy_step
        self.ended = False
        self._parser = ConsoleParser()
        self._records: deque[Signals] = deque()
        self._counts_from: int | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._heard, self._hung = time.monotonic(), False
        self._status: int | None = None
        """The exit status, once every process has ended; minus the number of a fatal signal."""
        checkpoint = restarts.run.path / start.path if start.path else None
        filler = Filler(config, restarts.run.path, self.checkpoint_dir, checkpoint, length)
        arguments = filler.arguments(
            (outside.resume_command if checkpoint else config.command) or ()
        )
        environment = _inherited() | filler.environment()
        self._log.touch(file_mode())
        with self._log.open("wb") as output:
            self._reaper = Child(reap, log=output)
        self._reaper.connection.send((arguments, environment, outside.cwd, outside.grace_s))
        self._output = self._log.open("rb", buffering=0)

    @property
    def validates_in_line(self) -> bool:
        """verl prints a step's validation with the step, so nothing more of it will follow."""
        return (self._parser.recorder.format or "").startswith("verl")

    def next_record(self) -> Signals | None:
        """The next record, in our steps. `None` after a short wait for one, or once `ended`."""
        if not self._records:
            self._read()
        if not self._records:
            return None
        signals = self._records.popleft()
        trains = any(value is not None for value in (signals.reward, signals.policy_loss))
        if self._counts_from is None and trains:
            # A log without steps counts its records from 1, also after a resume.
            resumed_at = self._start.policy_step
            self._counts_from = resumed_at if signals.step <= resumed_at else 0
        policy_step = signals.step + (self._counts_from or 0)
        if policy_step < self.policy_step or (self._start.path and self._counts_from is None):
            return None  # a validation of the checkpoint, which is on record already
        self.policy_step = policy_step
        return replace(signals, step=policy_step + self.offset, policy_step=policy_step)

    def end(self) -> None:
        """Return when every process of the trainer is gone, and so its GPUs are free."""
        with suppress(*GONE):
            self._reaper.connection.send("end")
        self._wait(self._outside.grace_s + _KILL_WAIT_S)
        self._reaper.stop()
        self._output.close()

    def failure(self) -> tuple[str | None, bool]:
        """Why the trainer ended, unless it finished its work; and whether a retry may well work."""
        status, ending = self._status or 0, self._parser.recorder.ending
        where = f"its output is in {Path(*self._log.parts[-2:])}"
        if self._hung:
            silence = self._outside.silence_s
            return f"the trainer printed nothing for {silence:g} s; {where}", True
        # A script that pipes into `tee` exits with 0 however the trainer ends.
        if not status and (ending.failure is None or self.policy_step >= self._length):
            if self._parser.recorder.records or self._start.path:
                return None, False
            return (
                "the trainer printed no metrics that could be read: print verl's or TRL's "
                f'lines, or JSON such as {{"step": 1, "reward": 0.4}}; {where}'
            ), False
        how = f"exited with status {status}" if status else "ended early"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            how += ", as happens when memory runs out"
        quote = ending.failure.quote if ending.failure else ending.last_line[:_QUOTED_CHARACTERS]
        passing = ending.ended in ("communication", "preempted") or status == -signal.SIGTERM
        return f"the trainer {how}{f': {quote}' if quote else ''}; {where}", passing

    def _read(self) -> None:
        if not self._hung and (data := self._output.read(_CHUNK_BYTES)):
            self._heard = time.monotonic()
            self._records.extend(self._parser.feed(self._decoder.decode(data)))
        elif self._hung or self._status is not None:
            self._records.extend(self._parser.close())
            self.ended = not self._records
        else:
            self._wait(_POLL_S)
            limit = self._outside.silence_s or math.inf
            self._hung = self._status is None and time.monotonic() - self._heard > limit

    def _wait(self, seconds: float) -> None:
        try:
            if self._status is None and self._reaper.connection.poll(seconds):
                self._status = self._reaper.connection.recv()
        except GONE:
            self._status = -signal.SIGKILL


def _inherited() -> dict[str, str]:
    inherited = {**os.environ, "PYTHONUNBUFFERED": "1"}
    if "RAY_RAYLET_PID" in inherited:
        # We are a sweep's worker. A trainer that uses Ray must not take our Ray for its own.
        for name in ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_NODE_ID"):
            inherited.pop(name, None)
        inherited["RAY_ADDRESS"] = "local"
    return inherited
