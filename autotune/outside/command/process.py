"""One launch of an outside trainer: its processes and its output."""

import codecs
import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from autotune.process.reaper import reap
from autotune.process.redaction import file_mode
from trainer.child import GONE, Child

_CHUNK_BYTES = 1 << 16
_POLL_S = 0.05
_KILL_WAIT_S = 30
"""A process stuck in a driver call outlives SIGKILL, and must not hold us for ever."""


class TrainerProcess:
    """Its output goes to a file, so it never waits for us, and nothing is lost if we die."""

    def __init__(
        self,
        arguments: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: str | None,
        log: Path,
        grace_s: float,
    ) -> None:
        self.status: int | None = None
        """The exit status, once every process has ended; minus the number of a fatal signal."""
        self._grace_s = grace_s
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._heard = time.monotonic()
        log.touch(file_mode())
        with log.open("wb") as output:
            self._reaper = Child(reap, log=output)
        self._reaper.connection.send((arguments, _environment(env), cwd, grace_s))
        self._log = log.open("rb", buffering=0)

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._heard

    def read(self) -> str | None:
        """New output, or "" after a short wait for some. `None` when there will be no more."""
        ended = self.status is not None
        if data := self._log.read(_CHUNK_BYTES):
            self._heard = time.monotonic()
            return self._decoder.decode(data)
        if ended:
            return None
        self._wait(_POLL_S)
        return ""

    def end(self) -> None:
        """Return when every process of the trainer is gone, and so its GPUs are free."""
        with suppress(*GONE):
            self._reaper.connection.send("end")
        self._wait(self._grace_s + _KILL_WAIT_S)
        if self.status is None:
            self.status = -signal.SIGKILL
        self._reaper.stop()
        self._log.close()

    def _wait(self, seconds: float) -> None:
        try:
            if self.status is None and self._reaper.connection.poll(seconds):
                self.status = self._reaper.connection.recv()
        except GONE:
            self.status = -signal.SIGKILL


def _environment(added: Mapping[str, str]) -> dict[str, str]:
    inherited = dict(os.environ)
    if "RAY_RAYLET_PID" in inherited:
        # We are a sweep's worker. A trainer that uses Ray must not take our Ray for its own.
        for name in ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_NODE_ID"):
            inherited.pop(name, None)
        inherited["RAY_ADDRESS"] = "local"
    return {**inherited, "PYTHONUNBUFFERED": "1", **added}
