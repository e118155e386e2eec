"""A user's reward function as a scorer: its arguments, and the calls that a batch becomes."""

import logging
import math
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from trainer.data.columns import ANSWER
from trainer.data.examples import Example, Prompt, TrainerState
from trainer.errors import InputError
from trainer.rewards.function_process import too_slow
from trainer.rewards.pool import NOT_CALLED, FunctionCall, FunctionPool, FunctionSpec
from trainer.rewards.reward import ScorerResult, Unscored, quoted
from trainer.rewards.user_function import Signature

_ARGUMENTS = {
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
    "openrlhf": ("queries", "prompts", "labels"),
    "trl": (
        *("prompts", "completions", "completion_ids", "environments"),
        *("trainer_state", "log_extra", "log_metric"),
    ),
}
_NOT_COLUMNS = (*_ARGUMENTS["trl"], "prompt", "completion")
_TOO_SLOW = (
    "`%s` outlasted reward.timeout_s on %d responses, and is called again on fewer; raise it."
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CallContext:
    """What a function may be given of the run, beyond a row and its response."""

    tokenize: Callable[[Sequence[str]], list[list[int]]] | None = None
    final_state: TrainerState | None = None
    """Held-out responses are always scored as at the last step, so that scores can be compared."""
    with_prompt: bool = False
    environment: str = ""
    """The file that defines the run's environment."""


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
    return Path(os.path.abspath(path)), name


def check_functions(
    specs: Sequence[str], key: str, keywords: Collection[str], examples: Iterable[Example]
) -> None:
    """Import the files, and match each signature with what the config and the data can give."""
    places = [parse_function(spec, key) for spec in specs]
    functions = tuple(FunctionSpec(str(path), name, key) for path, name in places)
    signatures = _signatures(functions, tuple(path.stat().st_mtime_ns for path, _ in places))
    for function, signature in zip(functions, signatures, strict=True):
        _check_signature(function, signature, keywords, examples)
    if unused := [name for name in keywords if not any(one.takes(name) for one in signatures)]:
        names = " or ".join(f"`{function.name}`" for function in functions)
        raise InputError(f"reward.function_kwargs.{unused[0]} is no parameter of {names}")


@lru_cache
def _signatures(functions: tuple[FunctionSpec, ...], versions: tuple[int, ...]) -> list[Signature]:
    return list(map(FunctionPool().load, functions))


def _check_signature(
    function: FunctionSpec,
    signature: Signature,
    keywords: Collection[str],
    examples: Iterable[Example],
) -> None:
    opening = f"{function.key}: `{function.name}({', '.join(signature.names)})` in {function.path}"
    given = [*_ARGUMENTS[signature.style], *keywords]
    missing = {*signature.required} - {*given}
    if signature.batched:
        missing -= {*ANSWER}
        columns: set[str] = set()
        for example in examples:
            if missing <= columns:
                return
            columns.update(_columns(example))
        if missing := missing - columns:
            shown = ", ".join(f"`{name}`" for name in sorted(columns))
            raise InputError(f"{opening} needs `{min(missing)}`, but the columns are {shown}")
    elif missing or (signature.style == "verl" and not signature.takes("solution_str")):
        raise InputError(
            f"{opening} cannot be called with the keywords {', '.join(given)}. A function takes "
            "verl's `solution_str`, TRL's `completions` or OpenRLHF's `queries`"
        )


class FunctionScorer:
    def __init__(
        self,
        spec: str,
        key: str,
        kwargs: Mapping[str, object],
        timeout_s: float,
        pool: FunctionPool | None = None,
        context: CallContext | None = None,
    ) -> None:
        path, self.name = parse_function(spec, key)
        self._function, self._pool = FunctionSpec(str(path), self.name, key), pool or FunctionPool()
        self._kwargs, self._timeout_s = dict(kwargs), timeout_s
        self._context = context or CallContext()
        self.signature = self._pool.load(self._function)
        self.reads_environments = self.signature.batched and self.signature.takes("environments")
        if not self.signature.batched:
            _check_signature(self._function, self.signature, kwargs, ())

    def __call__(self, prompts: Sequence[Example], responses: Sequence[str]) -> list[ScorerResult]:
        """A batch that fails is called again by prompt, and then by response, to lose less."""
        outcomes: list[ScorerResult] = [NOT_CALLED] * len(responses)
        pieces = self._shares(prompts)
        while pieces:
            calls = [
                self._call([prompts[row] for row in piece], [responses[row] for row in piece])
                for piece in pieces
            ]
            answers = self._pool.run(self._function, calls, self._timeout_s)
            failed = []
            for piece, answer in zip(pieces, answers, strict=True):
                each = [answer] * len(piece) if isinstance(answer, Unscored) else answer
                for row, outcome in zip(piece, each, strict=True):
                    outcomes[row] = outcome
                if isinstance(answer, Unscored) and len(piece) > 1:
                    if answer == too_slow(self._timeout_s):
                        _log.warning(_TOO_SLOW, self.name, len(piece))
                    groups = _groups(prompts, piece)
                    failed += groups if len(groups) > 1 else [[row] for row in piece]
            pieces = failed
        return outcomes

    def shown(self, prompt: Example, response: str) -> str:
        arguments = self._call([prompt], [response]).arguments
        if "environments" in arguments:
            arguments["environments"] = "as their episodes left them"
        names: Sequence[str] = _ARGUMENTS[self.signature.style]
        if self.signature.batched:
            names = tuple(dict.fromkeys(("completions", *self.signature.names)))
        return ", ".join(
            f"{name}={quoted(arguments[name])}"
            for name in names
            if name in arguments and name not in self._kwargs
        )

    def _shares(self, prompts: Sequence[Example]) -> list[list[int]]:
        """One call for each process. A prompt's responses stay together, to be compared."""
        if not self.signature.batched:
            return [[row] for row in range(len(prompts))]
        groups = _groups(prompts, range(len(prompts)))
        size = math.ceil(len(groups) / self._pool.size) or 1
        starts = range(0, len(groups), size)
        return [[row for group in groups[at : at + size] for row in group] for at in starts]

    def _call(self, prompts: list[Example], responses: list[str]) -> FunctionCall:
        first, style = prompts[0], self.signature.style
        read = first.text if isinstance(first, Prompt) else first.plain
        values: Sequence[object]
        if style == "trl":
            arguments = self._trl_arguments(prompts, responses)
        else:
            extra = {**first.extra_info, "prompt": first.extra_info.get("prompt") or first.plain}
            if isinstance(first, Prompt) and first.played:
                extra["messages"] = [message.turn for message in first.played.messages]
            text = read * self._context.with_prompt + responses[0]
            values = (first.data_source, text, first.ground_truth, extra)
            if style == "openrlhf":
                values = ([read + responses[0]], [read], [first.ground_truth])
            arguments = dict(zip(_ARGUMENTS[style], values, strict=True))
        return FunctionCall(arguments | self._kwargs, len(responses), _identity(first))

    def _trl_arguments(self, prompts: list[Example], responses: list[str]) -> dict[str, object]:
        rows = list(map(_columns, prompts))
        # `data prepare` and the built-in tasks keep the ground truth, but not its column's name.
        names = {*self.signature.required, *(name for row in rows for name in row)}
        arguments: dict[str, object] = {
            name: [
                row.get(name, prompt.ground_truth if name in ANSWER else None)
                for row, prompt in zip(rows, prompts, strict=True)
            ]
            for name in sorted(names - {*_ARGUMENTS["trl"]})
        }
        asked_at = prompts[0].asked_at if isinstance(prompts[0], Prompt) else None
        arguments["trainer_state"] = asked_at or self._context.final_state
        if played := [one.played for one in prompts if isinstance(one, Prompt) and one.played]:
            if self._context.environment and self.signature.takes("environments"):
                path = self._context.environment
                arguments["environments"] = [(path, one.environment) for one in played]
            return arguments | {
                "prompts": [[message.turn for message in one.messages] for one in prompts],
                "completions": [[message.turn for message in one.messages] for one in played],
                "completion_ids": [list(one.tokens) for one in played],
            }
        if self._context.tokenize and self.signature.takes("completion_ids"):
            arguments["completion_ids"] = self._context.tokenize(responses)
        if not any(prompt.chat for prompt in prompts):
            return arguments | {"prompts": [one.plain for one in prompts], "completions": responses}
        return arguments | {
            "prompts": [[message.turn for message in one.messages] for one in prompts],
            "completions": [[{"role": "assistant", "content": text}] for text in responses],
        }


def _columns(example: Example) -> dict[str, object]:
    truth = example.ground_truth
    known = {"data_source": example.data_source, "ground_truth": truth, "answer": truth}
    row = {**example.extra_info, **known, **example.columns}
    return {name: value for name, value in row.items() if name not in _NOT_COLUMNS}


def _groups(prompts: Sequence[Example], rows: Iterable[int]) -> list[list[int]]:
    return [list(group) for _, group in groupby(rows, lambda row: _identity(prompts[row]))]


def _identity(prompt: Example) -> Hashable:
    """One line of a file may hold many rows. An environment may reword a row for each episode."""
    return prompt.origin, prompt.setting or (prompt.messages, prompt.tools)
