"""Inside a trainer's process: timing its steps and their phases, and waiting for its turn."""

import functools
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.speed.jobs import Job, Step


class Meter:
    """Reads the job, and then a line for each step, from standard input."""

    def __init__(self) -> None:
        self.job = Job(**json.loads(sys.stdin.readline()))
        self.response_tokens = 0
        self._phases: dict[str, float] = defaultdict(float)
        self._timing = False
        # The libraries print too, so they are given standard error.
        self._reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        torch.set_num_threads(self.job.threads)

    def time(self, owner: object, name: str, phase: str | Callable[[], str]) -> None:
        """Count the time inside `owner.name` towards `phase`."""
        function = getattr(owner, name)

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._timing:
                return function(*args, **kwargs)
            self._timing, started = True, self._now()
            try:
                return function(*args, **kwargs)
            finally:
                self._timing = False
                self._phases[phase if isinstance(phase, str) else phase()] += self._now() - started

        setattr(owner, name, timed)

    def start_step(self) -> bool:
        """Blocks while the other trainer has the machine. False once the benchmark is over."""
        wanted = bool(sys.stdin.readline())
        self._phases.clear()
        self.response_tokens, self._started = 0, self._now()
        return wanted

    def end_step(self) -> None:
        seconds = self._now() - self._started
        step = Step(seconds, self.response_tokens, self._peak_bytes(), dict(self._phases))
        print(json.dumps(asdict(step)), file=self._reports)

    def _now(self) -> float:
        if self.job.device == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def _peak_bytes(self) -> int:
        """Of the largest worker; or else of this process and its helpers together."""
        own = psutil.Process()
        helpers = own.children(recursive=True)
        if self.job.workers > 1:
            return max(_peak_resident_bytes(one) for one in helpers if _is_worker(one))
        if self.job.device == "cuda":
            return torch.cuda.max_memory_allocated()
        return sum(map(_peak_resident_bytes, [own, *helpers]))


def _is_worker(process: psutil.Process) -> bool:
    try:
        return "".join(process.cmdline()).startswith("ray::Worker")
    except psutil.Error:
        return False


def _peak_resident_bytes(process: psutil.Process) -> int:
    """Linux only. `getrusage` would include what the parent held when it started us."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))
