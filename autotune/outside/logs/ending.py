"""How a job ended, from what it printed."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

Ended = Literal[
    "finished", "out_of_memory", "communication", "preempted", "interrupted", "error", "unknown"
]

# A cheap first pass: nearly every line of a log fails it.
_SUSPECT = re.compile(
    r"rror|ERROR|xception|Traceback|emory|oom|OOM|NCCL|nccl|[kK]illed|SIG|[sS]ignal|CANCELLED"
    r"|Terminated|reempt|fault|Abort|Interrupt|Final val|Training comp|TERM_|PBS:|Evicted"
    r"|Job '|: 100%|\^C|Max number of steps"
)
_CAUSES: dict[Ended, re.Pattern[str]] = {
    "out_of_memory": re.compile(
        r"OutOfMemoryError|(?:CUDA|HIP|NPU|XPU|MPS backend|[eE]rror:?|failure \d*) '?out of memory"
        r"|^MemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc|oom[-_]kill"
        r"|OOMKilled|OUT_OF_MEMORY|Out Of Memory|Out of memory: Kill|CUBLAS_STATUS_ALLOC_FAILED"
        r"|killed due to (?:the node running low on )?memory|TERM_MEMLIMIT"
        r"|Error: No available memory for the cache blocks"
    ),
    "communication": re.compile(
        r"Watchdog caught collective operation time|NCCL (?:error|communicator was aborted)"
        r"|nccl(?:System|Internal|Remote|UnhandledCuda)Error|Dist(?:Backend|Network|Store)Error"
        r"|NCCL operations have failed or timed out|watchdog got stuck|Error: NCCL"
        r"|gloo.{0,120}(?:Timed out|Connection (?:closed|reset))|Rendezvous\w+Error"
    ),
    "interrupted": re.compile(
        r"^(?:\^C)*KeyboardInterrupt\b|^(?:\^C)+|SIGINT received"
        r"|(?:[rR]eceived|got|[cC]aught) (?:signal:? )?(?:2(?: death|$)|SIGINT|Signals.SIGINT)"
    ),
    "preempted": re.compile(
        r"CANCELLED AT|DUE TO (?:PREEMPTION|TIME LIMIT)|SIGTERM received|^Terminated$"
        r"|(?:[rR]eceived|got|[cC]aught) (?:signal:? )?(?:15\b|SIGTERM|Signals.SIGTERM)"
        r"|(?i:\b(?:job|node|instance|pod|vm)\b.{0,40}\b(?:was|been|being) preempted)"
        r"|TERM_(?:PREEMPT|RUNLIMIT)|PBS: job killed|Reason: +(?:Evicted|Preempt)"
    ),
    "error": re.compile(
        r"^(?:.{0,200}: line \d+: +\d+ )?(?:Segmentation fault|Killed|Aborted|Bus error)"
        r"(?:$| \(core|  )|Fatal Python error|^RuntimeError: |^\w+(?:\.\w+)+(?:Error|Exception)[:(]"
        r"|^Job '\S+' failed"
    ),
}
_EXCEPTION = re.compile(
    r"(?:(?:\w+\.)*(?:[A-Z]+[a-z]+){2,}|(?:\w+\.)*\w*(?:Error|Exception)|(?:\w+\.)+[A-Z]\w+)(?:\(\w+\))?(?::|$)"
)
_TRACEBACK = "Traceback (most recent call last)"
# Launchers and Ray report that something else has died. They are quoted only if nothing else is.
_ECHO = re.compile(
    r"ray\.exceptions\.(?!OutOfMemory)|ChildFailedError|CalledProcessError|EngineDeadError"
    r"|ProcessRaisedException|ProcessExitedException|^Job '"
)
_FATAL = re.compile(r"Fatal Python|Segmentation fault|Bus error|Aborted|CUDA error|EngineDead")
_HARMLESS = re.compile(r"Exception ignored|Error in atexit|Exception in thread|--- Logging error")
_FINISHED = re.compile(
    r"['\"(]*Final validation metrics|Training completed\.|Job '\S+' succeeded"
    r"|Max number of steps has been reached"
)
_LAST_EPISODE = re.compile(r"Episode \[(\d+)/\1\]: 100%")
_LOGGER = re.compile(r"(?:ERROR|WARNING|INFO) [\d\- :]+ \[?[\w./]+:\d+\] +")
_LONGEST_QUOTE = 400


@dataclass(frozen=True, slots=True)
class Crash:
    kind: Ended
    quote: str
    line: int
    echo: bool = False
    caught: bool = False
    """A worker printed it. Had it ended the job, the driver would have said so too."""


class Ending:
    """Keeps the errors since the run last moved on: whatever came earlier, it survived."""

    def __init__(self) -> None:
        self.errors: dict[tuple[str, bool], Crash] = {}
        """The first of each wording, from a worker or not."""
        self.advances = 0
        self.last_line = ""
        self._finished = self._in_traceback = self._harmless = False
        self._survived: Counter[tuple[str, bool]] = Counter()

    @property
    def failure(self) -> Crash | None:
        """The first error that the job died of. Before an echo, that is a worker's newest."""
        caught = [error for error in self.errors.values() if error.caught]
        fatal = [error for error in self.errors.values() if not error.caught]
        quoted = [error for error in fatal if not error.echo] + caught[-1:] + fatal
        return quoted[0] if fatal else None

    @property
    def ended(self) -> Ended:
        if self.failure:
            return self.failure.kind
        return "finished" if self._finished else "unknown"

    def feed(self, line: str, number: int, *, in_worker: bool = False) -> None:
        self.last_line = line or self.last_line
        if not self._in_traceback and not _SUSPECT.search(line):
            return
        line = _LOGGER.sub("", line[: 10 * _LONGEST_QUOTE], count=1)
        if _FINISHED.match(line) or (_LAST_EPISODE.match(line) and self.failure is None):
            self.finish()
        elif _HARMLESS.match(line):
            self._harmless = True
        elif _TRACEBACK in line:
            self._in_traceback = True
            self._add(Crash("error", _TRACEBACK, number, echo=True, caught=in_worker))
        elif kind := self._kind(line):
            echo = bool(_ECHO.search(line))
            caught = in_worker and kind == "error" and not _FATAL.search(line)
            self.errors.pop((_TRACEBACK, in_worker), None)  # This line says more.
            self._add(Crash(kind, line[:_LONGEST_QUOTE], number, echo, caught))
            self._harmless = False
            self._in_traceback &= echo  # Ray puts the worker's own frames below its message.

    def advance(self) -> None:
        """Training has taken another step."""
        self.advances += 1
        self._finished = False
        self.survive()

    def survive(self) -> None:
        """Training went on after whatever was printed so far."""
        self._survived.update(self.errors.keys())
        self.errors.clear()
        self._in_traceback = self._harmless = False

    def finish(self) -> None:
        if not self._finished:
            self.advance()
        self._finished = True

    def fail(self, reason: str) -> None:
        """The trainer has said so itself."""
        self._add(Crash(self._kind(reason) or "error", reason[:_LONGEST_QUOTE], line=0))

    def _kind(self, line: str) -> Ended | None:
        if line.startswith(("File ", "raise ", "except ", "'", '"')):
            return None
        for kind, pattern in _CAUSES.items():
            if pattern.search(line):
                return kind
        return "error" if self._in_traceback and _EXCEPTION.match(line) else None

    def _add(self, error: Crash) -> None:
        key = re.sub(r"\d+", "", error.quote[:40]), error.caught
        # A reward function that prints a traceback at every step does not end the job.
        routine = error.kind == "error" and self._survived[key] >= 2
        if not (routine or self._harmless):
            self.errors.setdefault(key, error)
