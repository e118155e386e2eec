"""The process in which a user's reward function runs.

It reads batches of calls, and answers each call with `(row, None)` as it starts and with
`(row, score or reason)` as it ends.
"""

import asyncio
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from typing import Any

from trainer.child import GONE, connect
from trainer.errors import InputError

_CONCURRENT_CALLS = 32
Function = Callable[..., Any]
Calls = list[tuple[int, dict[str, object]]]


def main() -> None:
    connection = connect()
    path, name, keywords, timeout_s = connection.recv()
    try:
        function = _load(path, name, keywords)
    except InputError as error:
        connection.send(str(error))
        return
    connection.send(None)
    # One loop for the whole run, since clients that the function keeps are bound to it.
    with asyncio.Runner() as runner, suppress(*GONE):
        while True:
            calls = connection.recv()
            if waiting := list(_call_each(function, calls, connection, path)):
                runner.run(_await_all(waiting, connection, path, timeout_s))


def _call_each(
    function: Function, calls: Calls, connection: Connection, path: str
) -> Iterator[tuple[int, Any]]:
    """Yields the results that have yet to be awaited."""
    for row, arguments in calls:
        connection.send((row, None))
        try:
            if inspect.isawaitable(result := function(**arguments)):
                yield row, result
            else:
                connection.send((row, _to_score(result)))
        except (Exception, SystemExit) as error:
            connection.send((row, _describe(error, path)))


async def _await_all(
    waiting: list[tuple[int, Any]], connection: Connection, path: str, timeout_s: float
) -> None:
    slots = asyncio.Semaphore(_CONCURRENT_CALLS)

    async def finish(row: int, result: Any) -> None:
        async with slots:
            connection.send((row, None))
            try:
                async with asyncio.timeout(timeout_s) as limit:
                    outcome = _to_score(await result)
            except (Exception, SystemExit) as error:
                outcome = _describe(error, path)
            connection.send((row, too_slow(timeout_s) if limit.expired() else outcome))

    await asyncio.gather(*(finish(*one) for one in waiting))


def too_slow(timeout_s: float) -> str:
    return f"hung: no answer within reward.timeout_s={timeout_s:g} seconds"


def _load(path: str, name: str, keywords: list[str]) -> Function:
    # As under verl, the file may import from the working directory; and from beside itself.
    sys.path[:0] = [os.path.dirname(path), os.getcwd()]
    loader = SourceFileLoader("user_reward", path)
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # From the source: cached bytecode misses an edit that keeps the size within one second.
        exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot be imported: it {_describe(error, path)}") from None
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == spec.name]
        raise InputError(f"has no function `{name}`; it defines {', '.join(own) or 'none'}")
    return _by_keyword(function, name, keywords)


def _by_keyword(function: Function, name: str, keywords: list[str]) -> Function:
    """Leave out those of verl's arguments that the function does not take."""
    signature = inspect.signature(function)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    optional = ("data_source", "ground_truth", "extra_info")
    kept = [k for k in keywords if takes_any or k not in optional or k in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(kept))
    except TypeError as error:
        raise InputError(
            f"has `{name}{signature}`, which cannot be called with the keywords "
            f"{', '.join(keywords)}: {error}"
        ) from None
    return lambda **arguments: function(**{key: arguments[key] for key in kept})


def _to_score(result: object) -> float | str:
    value: Any = result.get("score") if isinstance(result, dict) else result
    if hasattr(value, "__float__") and not isinstance(value, str):
        return float(value)
    return f"returned {repr(result)[:80]}, not a number or a dict with a `score`"


def _describe(error: BaseException, path: str) -> str:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    where = f" at line {lines[-1]}" if lines else ""
    return f"raised {type(error).__name__}({' '.join(str(error).split())[:200]!r}){where}"


if __name__ == "__main__":
    main()
