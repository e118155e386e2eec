"""One launch of an outside trainer, as a stream of records that ends with a cause."""

import signal
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.config.run_config import RunConfig
from autotune.outside.command.placeholders import Filler
from autotune.outside.command.process import TrainerProcess
from autotune.outside.command.restarts import Restarts
from autotune.outside.logs.console import ConsoleParser
from trainer.signals import Signals

_QUOTED_CHARACTERS = 300


@dataclass(frozen=True)
class LaunchFailure:
    cause: str
    passing: bool = False
    """Whether the same command may well work if it is tried again."""


class TrainerLaunch:
    def __init__(self, config: RunConfig, restarts: Restarts, step: int, length: int) -> None:
        """`step` counts the attempts so far, and `length` is the trainer's own step to end at."""
        start = restarts.points[-1]
        self._config, self._start, self._length = config, start, length
        self.checkpoint_dir, self._log = restarts.new_launch()
        self.offset = max(step, start.step) - start.policy_step
        """What turns the trainer's own step into ours."""
        self.policy_step = start.policy_step
        self.ended = False
        self._parser = ConsoleParser()
        self._records: deque[Signals] = deque()
        self._counts_from: int | None = None
        self._hung = False
        self._tail = ""
        checkpoint = restarts.run.path / start.path if start.path else None
        filler = Filler(config, restarts.run.path, self.checkpoint_dir, checkpoint, length)
        template = config.outside.resume_command if checkpoint else config.command
        self._process = TrainerProcess(
            filler.arguments(template or ()),
            env=filler.environment(),
            cwd=config.outside.cwd,
            log=self._log,
            grace_s=config.outside.grace_s,
        )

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
        self._process.end()

    def failure(self) -> LaunchFailure | None:
        """Why the trainer ended, unless it finished its work."""
        status, ending = self._process.status or 0, self._parser.recorder.ending
        where = f"its output is in {Path(*self._log.parts[-2:])}"
        if self._hung:
            silence = self._config.outside.silence_s
            return LaunchFailure(f"the trainer printed nothing for {silence:g} s; {where}", True)
        # A script that pipes into `tee` exits with 0 however the trainer ends.
        if not status and (ending.failure is None or self.policy_step >= self._length):
            if self._parser.recorder.records or self._start.path:
                return None
            return LaunchFailure(
                "the trainer printed no metrics that could be read: print verl's or TRL's "
                f'lines, or JSON such as {{"step": 1, "reward": 0.4}}; {where}'
            )
        how = f"exited with status {status}" if status else "ended early"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            how += ", as happens when memory runs out"
        last = self._tail.strip().splitlines()[-1:]
        quote = ending.failure.quote if ending.failure else "".join(last)[:_QUOTED_CHARACTERS]
        passing = ending.ended in ("communication", "preempted") or status == -signal.SIGTERM
        return LaunchFailure(f"the trainer {how}{f': {quote}' if quote else ''}; {where}", passing)

    def _read(self) -> None:
        text = None if self._hung else self._process.read()
        silence = self._config.outside.silence_s
        if text is None:
            self._records.extend(self._parser.close())
            self.ended = not self._records
        elif text:
            self._tail = (self._tail + text)[-10 * _QUOTED_CHARACTERS :]
            self._records.extend(self._parser.feed(text))
        elif silence and self._process.status is None and self._process.silent_s > silence:
            self._hung = True
