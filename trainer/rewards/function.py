"""A user's reward function, run in a process of its own so that a hung call can be ended."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from trainer.child import GONE, Child
from trainer.data.examples import Example
from trainer.errors import InputError
from trainer.rewards import function_process
from trainer.rewards.reward import Unscored, quoted

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_IMPORT_TIMEOUT_S = 300
_GRACE_S = 0.5
"""Lets an async function report its own time-out before its process is ended."""
_MOST_LOST_IN_A_ROW = 2


def names_function(spec: str) -> bool:
    return spec.lower().endswith(".py") or ".py:" in spec.lower()


def parse_function(spec: str, key: str) -> tuple[Path, str]:
    """`file.py:name`; the name is verl's `compute_score` if left out."""
    file, colon, name = spec.rpartition(":")
    if not colon or not name.isidentifier():
        file, name = spec, "compute_score"
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"{key}: {path} does not exist; write the function as `file.py:name`")
    return path.absolute(), name


def check_function(spec: str, key: str, keywords: tuple[str, ...]) -> None:
    """Import the file and match the signature, once for each version of the file."""
    path = parse_function(spec, key)[0]
    _check(spec, key, keywords, (path, path.stat().st_mtime_ns))


@lru_cache
def _check(spec: str, key: str, keywords: tuple[str, ...], version: tuple[Path, int]) -> None:
    FunctionScorer(spec, key, dict.fromkeys(keywords), _IMPORT_TIMEOUT_S)


class FunctionScorer:
    def __init__(self, spec: str, key: str, kwargs: Mapping[str, object], timeout_s: float) -> None:
        self._path, self._name = parse_function(spec, key)
        self._key, self._kwargs, self._timeout_s = key, dict(kwargs), timeout_s
        self._start()

    def __call__(
        self, prompts: Sequence[Example], responses: Sequence[str]
    ) -> list[float | Unscored]:
        outcomes: dict[int, float | Unscored] = {}
        pending = list(range(len(responses)))
        lost_in_a_row = 0
        while pending and lost_in_a_row < _MOST_LOST_IN_A_ROW:
            lost = self._run(
                [(row, self._arguments(prompts[row], responses[row])) for row in pending], outcomes
            )
            answered = sum(row in outcomes for row in pending)
            lost_in_a_row = 1 if answered > 1 else lost_in_a_row + 1
            pending = [row for row in pending if row not in outcomes]
            if lost is not None:
                # The prompt may be the cause, so its other responses go last.
                pending.sort(key=lambda row: prompts[row].origin == prompts[lost].origin)
        skipped = Unscored(f"was not called, after {_MOST_LOST_IN_A_ROW} lost calls in a row")
        return [outcomes.get(row, skipped) for row in range(len(responses))]

    def shown(self, prompt: Example, response: str) -> str:
        arguments = self._arguments(prompt, response)
        return ", ".join(f"{name}={quoted(arguments[name])}" for name in _ARGUMENTS)

    def _arguments(self, prompt: Example, response: str) -> dict[str, object]:
        extra = {"prompt": prompt.plain, **prompt.extra_info}
        values = (prompt.data_source, response, prompt.ground_truth, extra)
        return {**dict(zip(_ARGUMENTS, values, strict=True)), **self._kwargs}

    def _run(
        self, calls: function_process.Calls, outcomes: dict[int, float | Unscored]
    ) -> int | None:
        """Record answers until all are in. Returns the row of a call that hung or crashed."""
        if self._child.process.poll() is not None:
            self._child.stop()
            self._start()
        started = [calls[0][0]]
        goal = len(outcomes) + len(calls)
        reason = function_process.too_slow(self._timeout_s)
        try:
            self._child.connection.send(calls)
            while len(outcomes) < goal and self._child.connection.poll(self._timeout_s + _GRACE_S):
                row, outcome = self._child.connection.recv()
                if outcome is None:
                    started.append(row)
                else:
                    outcomes[row] = Unscored(outcome) if isinstance(outcome, str) else outcome
        except GONE:
            reason = f"ended its process (exit code {self._child.process.wait()})"
        finally:
            # Also on Ctrl-C: late answers must not be taken for the next batch's.
            if len(outcomes) < goal:
                self._child.stop()
        unanswered = [row for row, _ in calls if row not in outcomes]
        lost = next((row for row in [*reversed(started), *unanswered] if row not in outcomes), None)
        if lost is not None:
            outcomes[lost] = Unscored(reason)
        return lost

    def _start(self) -> None:
        self._child = Child(function_process.__name__)
        try:
            keywords = [*_ARGUMENTS, *self._kwargs]
            self._child.connection.send((str(self._path), self._name, keywords, self._timeout_s))
            ready = self._child.connection.poll(_IMPORT_TIMEOUT_S)
            problem = (
                self._child.connection.recv()
                if ready
                else f"took over {_IMPORT_TIMEOUT_S} s to import"
            )
        except GONE:
            problem = f"ended its process on import (exit code {self._child.process.wait()})"
        if problem:
            self._child.stop()
            raise InputError(f"{self._key}: {self._path} {problem}")
