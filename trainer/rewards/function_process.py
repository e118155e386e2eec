"""The process in which a user's reward function runs.

It reads batches of calls, and answers each call with `(row, None)` as it starts and with
`(row, score or reason)` as it ends.
"""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from typing import Any

from trainer.child import GONE, connect

_CONCURRENT_CALLS = 32
Function = Callable[..., Any]
Calls = list[tuple[int, dict[str, object]]]


def main() -> None:
    connection = connect()
    path, name, keywords, timeout_s = connection.recv()
    try:
        function = _load(path, name, keywords)
    except _Unusable as error:
        connection.send(str(error))
        return
    connection.send(None)
    serve = _Server(function, path, connection, timeout_s)
    try:
        while True:
            serve(connection.recv())
    except GONE:
        return


class _Unusable(Exception):
    pass


class _Server:
    def __init__(
        self, function: Function, path: str, connection: Connection, timeout_s: float
    ) -> None:
        self._function, self._path = function, path
        self._send, self._timeout_s = connection.send, timeout_s
        self._runner: Any = None

    def __call__(self, calls: Calls) -> None:
        waiting = []
        for row, arguments in calls:
            self._send((row, None))
            try:
                result = self._function(**arguments)
                if inspect.isawaitable(result):
                    waiting.append((row, result))
                    continue
                outcome = _to_score(result)
            except (Exception, SystemExit) as error:
                outcome = _describe(error, self._path)
            self._send((row, outcome))
        if waiting:
            import asyncio

            # One loop for the whole run, since clients that the function keeps are bound to it.
            self._runner = self._runner or asyncio.Runner()
            self._runner.run(self._await_all(waiting))

    async def _await_all(self, waiting: list[tuple[int, Any]]) -> None:
        import asyncio

        slots = asyncio.Semaphore(_CONCURRENT_CALLS)

        async def finish(row: int, result: Any) -> None:
            async with slots:
                self._send((row, None))
                limit = asyncio.timeout(self._timeout_s)
                try:
                    async with limit:
                        outcome = _to_score(await result)
                except (Exception, SystemExit) as error:
                    outcome = _describe(error, self._path)
                self._send((row, too_slow(self._timeout_s) if limit.expired() else outcome))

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
        raise _Unusable(f"cannot be imported: it {_describe(error, path)}") from None
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == spec.name]
        raise _Unusable(f"has no function `{name}`; it defines {', '.join(own) or 'none'}")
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
        raise _Unusable(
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
