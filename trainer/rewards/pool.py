"""The processes that run a reward's functions, so that a hung call can be ended."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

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
ResultT = TypeVar("ResultT")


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
    prompt: Hashable


Answer = list[ScorerResult] | Unscored
"""An outcome for each response of a call, or why the whole call failed."""


class FunctionPool:
    """Functions that share a pool share its processes, so each file is imported once in each."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._children: list[Child] = []

    def load(self, function: FunctionSpec) -> Signature:
        """Have the function ready in every process, starting any that is missing."""
        self._children = [one for one in self._children if one.process.poll() is None]
        self._children += [
            Child(function_process.main) for _ in range(self.size - len(self._children))
        ]
        return self._in_each(_signature, function)[0]

    def run(
        self, function: FunctionSpec, calls: Sequence[FunctionCall], timeout_s: float
    ) -> list[Answer]:
        """In a round, each process takes calls until none is left or it loses one."""
        answers: dict[int, Answer] = {}
        pending, lost_in_a_row = list(enumerate(calls)), 0
        while pending and lost_in_a_row < _MOST_LOST_IN_A_ROW:
            # Plain calls go out singly, so that a slow one holds up no other.
            together = self.load(function).asynchronous or self.size == 1
            size = math.ceil(len(pending) / self.size) if together else 1
            shares = iter([pending[at : at + size] for at in range(0, len(pending), size)])
            answered = len(answers)
            found = self._in_each(_serve, function, shares, timeout_s, answers)
            lost = {number: reason for one in found for number, reason in one.items()}
            lost_in_a_row = 1 + (lost_in_a_row if len(answers) == answered else 0)
            answers |= lost
            # The prompt may be the cause, so its other responses go last.
            suspects = {calls[number].prompt for number in lost}
            pending = [(number, call) for number, call in pending if number not in answers]
            pending.sort(key=lambda one: one[1].prompt in suspects)
        return [answers.get(number, NOT_CALLED) for number in range(len(calls))]

    def _in_each(self, talk: Callable[..., ResultT], *arguments: object) -> list[ResultT]:
        """Talk to every process at once."""
        with ThreadPoolExecutor(self.size) as threads:
            try:
                return list(threads.map(lambda child: talk(child, *arguments), self._children))
            except BaseException:  # Also Ctrl-C: late answers must not pass for the next batch's.
                for child in self._children:
                    child.stop()
                raise


def _serve(
    child: Child,
    function: FunctionSpec,
    shares: Iterable[list[tuple[int, FunctionCall]]],
    timeout_s: float,
    answers: dict[int, Answer],
) -> dict[int, Unscored]:
    """Fills in `answers`. Returns the call that cost the process its life, if one did."""
    for share in shares:
        sent = [(number, call.arguments, call.responses) for number, call in share]
        unanswered = [number for number, _ in share]  # The one that began last is first.
        try:
            child.connection.send(((function.path, function.name), sent, timeout_s))
            while unanswered and child.connection.poll(timeout_s + _GRACE_S):
                number, answer = child.connection.recv()
                unanswered.remove(number)
                if answer is None:
                    unanswered.insert(0, number)
                else:
                    answers[number] = answer
            reason = function_process.too_slow(timeout_s)
        except GONE:
            reason = Unscored(f"ended its process (exit code {child.process.wait()})")
        if unanswered:
            child.stop()
            return {unanswered[0]: reason}
    return {}


def _signature(child: Child, function: FunctionSpec) -> Signature:
    try:
        child.connection.send(((function.path, function.name), [], 0))
        ready = child.connection.poll(_IMPORT_TIMEOUT_S)
        answer = child.connection.recv() if ready else f"took over {_IMPORT_TIMEOUT_S} s to import"
    except GONE:
        answer = f"ended its process on import (exit code {child.process.wait()})"
    if not isinstance(answer, Signature):
        raise InputError(f"{function.key}: {function.path} {answer}")
    return answer
