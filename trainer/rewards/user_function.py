"""Loads a user's reward function, and calls it in the signature that it was written for.

verl's takes one response, as `solution_str`. TRL's takes a batch, as `completions`. OpenRLHF's
takes lists, and each of its `queries` is a prompt followed by its response.
"""

import importlib.util
import inspect
import math
import os
import pickle
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from trainer.errors import InputError
from trainer.rewards.imports import import_root
from trainer.rewards.reward import Detailed, ScorerResult, Unscored

Style = Literal["verl", "trl", "openrlhf"]
_TELLTALES: dict[str, Style] = {
    "solution_str": "verl",
    "completions": "trl",
    "queries": "openrlhf",
    "completion_ids": "trl",
    "prompts": "trl",
    "environments": "trl",
}
"""The first of these parameters that a function has decides."""
_MOST_EXTRAS = 32
# What Python says when code for messages is given text, and the other way round.
_WANTS_CHAT = re.compile("string indices must be|'str' object has no attribute 'get'")
_WANTS_TEXT = re.compile("""'list' object has no attribute|(got|not) ['"]?list""")


@dataclass(frozen=True, slots=True)
class Signature:
    style: Style
    asynchronous: bool
    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool

    @property
    def batched(self) -> bool:
        return self.style == "trl"

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names


class UserFunction:
    def __init__(self, path: str, name: str) -> None:
        function = named_in(path, name, callable)
        if inspect.isclass(function):
            try:
                function = function()
            except Exception as error:
                raise InputError(
                    f"has the class `{name}`, and `{name}()` {described(error, path)}; make an "
                    "instance in the file, and name that"
                ) from None
        if not callable(function):
            raise InputError(f"has the class `{name}`, whose instances cannot be called")
        self._function: Callable[..., Any] = function
        self._path, self.signature = path, _signature(function)

    def __call__(self, arguments: dict[str, Any], count: int) -> Any:
        """The outcomes of `count` responses, or something to await for them."""
        logged: list[dict[str, float]] = [{} for _ in range(count)]
        if self.signature.batched:
            arguments = _loggers(logged) | arguments
        try:
            if "environments" in arguments:
                arguments["environments"] = [_restored(*one) for one in arguments["environments"]]
            try:
                result = self._call(arguments)
            except (TypeError, AttributeError) as error:
                result = self._call(self._in_other_form(arguments, error))
            if inspect.isawaitable(result):
                return self._awaited(result, arguments, logged)
            return self._outcomes(result, logged)
        except (Exception, SystemExit) as error:
            return Unscored(described(error, self._path))

    async def _awaited(
        self, waiting: Any, arguments: dict[str, Any], logged: list[dict[str, float]]
    ) -> list[ScorerResult] | Unscored:
        try:
            try:
                result = await waiting
            except (TypeError, AttributeError) as error:
                result = await self._call(self._in_other_form(arguments, error))
            return self._outcomes(result, logged)
        except (Exception, SystemExit) as error:
            return Unscored(described(error, self._path))

    def _call(self, arguments: Mapping[str, object]) -> Any:
        return self._function(**{k: v for k, v in arguments.items() if self.signature.takes(k)})

    def _in_other_form(self, arguments: dict[str, Any], error: Exception) -> dict[str, Any]:
        """A TRL script often wraps a table's text in messages, and its rewards expect that."""
        if not self.signature.batched:
            raise error
        chat = isinstance(arguments["completions"][0], list)
        if not (_WANTS_TEXT if chat else _WANTS_CHAT).search(str(error)):
            raise error
        return arguments | {
            key: [
                one[-1]["content"] if chat else [{"role": role, "content": one}]
                for one in arguments[key]
            ]
            for key, role in (("prompts", "user"), ("completions", "assistant"))
        }

    def _outcomes(
        self, result: Any, logged: list[dict[str, float]]
    ) -> list[ScorerResult] | Unscored:
        if self.signature.style == "openrlhf":
            fields = result if isinstance(result, Mapping) else {"rewards": result}
            figures = {**(fields.get("extra_logs") or {}), "score": fields["rewards"]}
            result = {name: _only(value) for name, value in figures.items()}
        if not self.signature.batched:
            return [_outcome(result, {}, optional=False)]
        results = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(results, list | tuple) or len(results) != len(logged):
            wanted = f"a list with a reward for each of {len(logged)} completions"
            return Unscored(f"returned {repr(result)[:80]}, not {wanted}")
        return [_outcome(*one, optional=True) for one in zip(results, logged, strict=True)]


def _outcome(result: object, logged: Mapping[str, float], *, optional: bool) -> ScorerResult:
    fields = result if isinstance(result, Mapping) else {"score": result}
    score = _number(fields.get("score"))
    figures = {str(k): _number(v) for k, v in fields.items() if k != "score"} | dict(logged)
    extras = dict([(k, v) for k, v in figures.items() if v is not None][:_MOST_EXTRAS])
    # TRL turns `None` into NaN, and leaves both out of the sum.
    if optional and (fields.get("score", 0) is None or (score and math.isnan(score))):
        return Detailed(None, extras)
    if score is None:
        return Unscored(f"returned {repr(result)[:80]}, not a number or a dict with a `score`")
    return Detailed(score, extras) if extras else score


def _only(values: Any) -> Any:
    values = values.tolist() if hasattr(values, "tolist") else values
    return values[0] if isinstance(values, list | tuple) and len(values) == 1 else values


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def _loggers(logged: Sequence[dict[str, float]]) -> dict[str, object]:
    """TRL's two ways to log from a reward. Their numbers become components."""

    def log_extra(column: str, values: Sequence[object]) -> None:
        for figures, value in zip(logged, values, strict=False):
            if (number := _number(value)) is not None:
                figures[column] = number

    def log_metric(name: str, value: object) -> None:
        log_extra(name, [value] * len(logged))

    return {"log_extra": log_extra, "log_metric": log_metric}


def _signature(function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
    names = tuple(one.name for one in named)
    inner = inspect.unwrap(function)
    return Signature(
        style=next((style for name, style in _TELLTALES.items() if name in names), "verl"),
        asynchronous=any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__))),
        names=names,
        required=tuple(one.name for one in named if one.default is one.empty),
        takes_any=any(one.kind is one.VAR_KEYWORD for one in parameters),
    )


def _restored(path: str, copy: bytes) -> object:
    """An environment as its episode left it. Its class is found once its file is imported."""
    _imported(path)
    kind, state = pickle.loads(copy)
    environment = object.__new__(pickle.loads(kind))
    vars(environment).update({name: pickle.loads(value) for name, value in state.items()})
    return environment


def named_in(path: str, name: str, suits: Callable[[object], bool]) -> Any:
    module = _imported(path)
    if not suits(found := getattr(module, name, None)):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise InputError(f"has no function `{name}`; it defines {', '.join(own) or 'none'}")
    return found


@cache
def _imported(path: str) -> ModuleType:
    root = import_root(Path(path))
    # Under its own name, by which the processes of a `spawn` pool import it in their turn.
    *package, stem = Path(path).relative_to(root).with_suffix("").parts
    try:
        if package:
            sys.path.insert(0, str(root))
            importlib.import_module(".".join(package))
        # As under verl, the file may import from the working directory; and from beside itself.
        sys.path[:0] = [os.path.dirname(path), os.getcwd()]
        name = ".".join(package if package and stem == "__init__" else [*package, stem])
        if getattr(sys.modules.get(name), "__file__", None) == path:
            return sys.modules[name]
        if name in sys.modules or name in sys.stdlib_module_names or "." in stem:
            name = ".".join([*package, f"user_file_{zlib.crc32(path.encode())}"])
        loader = SourceFileLoader(name, path)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # From the source: cached bytecode misses an edit that keeps the size within one second.
        exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot be imported: it {described(error, path)}") from None
    return module


def described(error: BaseException, path: str) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    where = f" at line {lines[-1]}" if lines else ""
    return f"raised {type(error).__name__}({' '.join(str(error).split())[:200]!r}){where}"
