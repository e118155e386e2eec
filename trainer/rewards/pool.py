"""The processes that run a reward's functions, so that a hung call can be ended."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from trainer.child import GONE, Child
from trainer.errors import InputError
from trainer.rewards import function_process
from trainer.rewards.reward import ScorerResult, Unscored
from trainer.rewards.user_function import Signature

_IMPORT_TIMEOUT_S = 300
_GRACE_S = 0.5
"""Lets an async function report its own time-out before its process is ended."""
_MOST_LOST_IN_A_ROW = 2
"""For each process."""
NOT_CALLED = Unscored("was not called, after too many lost calls in a row")


@dataclass(frozen=True, slots=True)
class FunctionSpec:
    path: str
    name: str
    key: str
    """The config key that names it, for messages."""


@dataclass(frozen=True, slots=True)
class FunctionCall:
    arguments: dict[str, object]
    responses: int
    origin: str


@dataclass(eq=False)
class _Process:
    child: Child = field(default_factory=lambda: Child(function_process.main))
    loaded: dict[FunctionSpec, Signature] = field(default_factory=dict)
    open_calls: list[int] = field(default_factory=list)
    """The numbers of the calls that it has yet to answer; the one that began last is first."""
    deadline: float = math.inf


class FunctionPool:
    """Functions that share a pool share its processes, so each file is imported once in each."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._processes: list[_Process] = []

    def load(self, function: FunctionSpec, processes: int = 1) -> Signature:
        """Have the function ready in every process, starting them until there are `processes`."""
        for process in self._processes:
            if process.child.process.poll() is not None:
                process.child.stop()
        self._processes = [one for one in self._processes if one.child.stop.alive]
        self._processes += [_Process() for _ in range(processes - len(self._processes))]
        new = [one for one in self._processes if function not in one.loaded]
        try:
            for process in new:
                process.child.connection.send(((function.path, function.name), [], 0))
            for process in new:
                process.loaded[function] = _signature(process.child, function)
        finally:
            for process in new:
                if function not in process.loaded:
                    process.child.stop()
        return self._processes[0].loaded[function]

    def run(
        self, function: FunctionSpec, calls: Sequence[FunctionCall], timeout_s: float
    ) -> list[list[ScorerResult] | Unscored]:
        """For each call, an outcome for each of its responses, or why the whole call failed."""
        answers: dict[int, list[ScorerResult] | Unscored] = {}
        pending, lost_in_a_row = list(range(len(calls))), 0
        patience = _MOST_LOST_IN_A_ROW * self.size
        try:
            while self._busy() or (pending and lost_in_a_row < patience):
                if pending and lost_in_a_row < patience:
                    self._hand_out(function, calls, pending, timeout_s)
                answered = len(answers)
                lost = self._listen(answers, timeout_s)
                lost_in_a_row = len(lost) + (lost_in_a_row if len(answers) == answered else 0)
                for reason, (number, *rest) in lost:
                    answers[number] = reason
                    # The prompt may be the cause, so its other responses go last.
                    suspect = calls[number].origin
                    pending = sorted([*rest, *pending], key=lambda n: calls[n].origin == suspect)
        finally:
            # Also on Ctrl-C: late answers must not be taken for the next batch's.
            for process in self._busy():
                _end(process)
        return [answers.get(number, NOT_CALLED) for number in range(len(calls))]

    def _busy(self) -> list[_Process]:
        return [process for process in self._processes if process.open_calls]

    def _hand_out(
        self,
        function: FunctionSpec,
        calls: Sequence[FunctionCall],
        pending: list[int],
        timeout_s: float,
    ) -> None:
        if len(self._busy()) == self.size:
            return
        signature = self.load(function, min(self.size, len(calls)))
        # Plain calls go out singly, so that a slow one holds up no other.
        share = math.ceil(len(pending) / self.size) if signature.asynchronous else 1
        share = len(pending) if self.size == 1 else share
        for process in self._processes:
            if pending and not process.open_calls:
                process.open_calls, pending[:] = pending[:share], pending[share:]
                sent = [(n, calls[n].arguments, calls[n].responses) for n in process.open_calls]
                with suppress(*GONE):  # `_listen` finds that out.
                    process.child.connection.send(((function.path, function.name), sent, timeout_s))
                process.deadline = time.monotonic() + timeout_s + _GRACE_S

    def _listen(
        self, answers: dict[int, list[ScorerResult] | Unscored], timeout_s: float
    ) -> list[tuple[Unscored, list[int]]]:
        """Take a message from each process that has one. Returns the open calls of lost ones."""
        busy, lost = self._busy(), []
        soonest = min(process.deadline for process in busy)
        ready = wait([one.child.connection for one in busy], max(soonest - time.monotonic(), 0))
        for process in busy:
            if process.child.connection not in ready:
                if process.deadline <= time.monotonic():
                    lost.append((function_process.too_slow(timeout_s), _end(process)))
                continue
            try:
                number, outcomes = process.child.connection.recv()
            except GONE:
                reason = f"ended its process (exit code {process.child.process.wait()})"
                lost.append((Unscored(reason), _end(process)))
                continue
            process.deadline = time.monotonic() + timeout_s + _GRACE_S
            process.open_calls.remove(number)
            if outcomes is None:
                process.open_calls.insert(0, number)
            else:
                answers[number] = outcomes
        return lost


def _end(process: _Process) -> list[int]:
    process.child.stop()
    unanswered, process.open_calls = process.open_calls, []
    return unanswered


def _signature(child: Child, function: FunctionSpec) -> Signature:
    try:
        ready = child.connection.poll(_IMPORT_TIMEOUT_S)
        answer = child.connection.recv() if ready else f"took over {_IMPORT_TIMEOUT_S} s to import"
    except GONE:
        answer = f"ended its process on import (exit code {child.process.wait()})"
    if not isinstance(answer, Signature):
        raise InputError(f"{function.key}: {function.path} {answer}")
    return answer
