"""The processes that run users' tools and environments.

The first imports the user's files, and then only forks. Each fork serves one episode at a time, so
one that hangs or dies takes no other along, and each has random numbers of its own.
"""

import asyncio
import gc
import inspect
import os
import pickle
import random
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from trainer.child import outlast_stop_signals
from trainer.errors import InputError
from trainer.rewards.user_function import described, named_in

Place = tuple[str, str]
"""A file, and a name in it."""
_MOST_CHARACTERS = 1_000_000
"""Of a reply, before the trainer cuts it to an observation's size."""


@dataclass(frozen=True)
class Offer:
    """What one kind of environment offers, together with the run's own tools."""

    schemas: list[dict[str, Any]]
    steps: bool
    rewards: bool


class Reply(NamedTuple):
    text: str
    failed: bool = False
    done: bool = False


class Player:
    """The trainer calls its public methods by name."""

    def __init__(self, tools: Sequence[Place], environment: Place | None) -> None:
        self._tools = [tool for place in tools for tool in _load(place, "rollout.tools").values()]
        self._makers = _load(environment, "rollout.environment") if environment else {}
        self._made: dict[str, Any] = {}
        self._environment: Any = None
        self._reward = 0.0
        self._runner = asyncio.Runner()

    def describe(self) -> dict[str, Offer]:
        """By the name of the environment, which is empty unless there are several."""
        offers = {}
        for name in self._makers or [""]:
            self._choose(name)
            if self._makers and not callable(getattr(self._environment, "reset", None)):
                raise InputError("the environment has no method `reset`")
            steps = hasattr(self._environment, "step")
            rewards = steps or hasattr(self._environment, "get_reward")
            offers[name] = Offer(list(map(_schema, self._offered().values())), steps, rewards)
        return offers

    def reset(self, name: str, row: Mapping[str, object], seed: int) -> Reply:
        self._choose(name)
        self._reward = 0.0
        random.seed(seed)
        np.random.seed(seed)
        if self._environment is None:
            return Reply("")
        parameters = inspect.signature(self._environment.reset).parameters
        if all(one.kind is not one.VAR_KEYWORD for one in parameters.values()):
            row = {column: value for column, value in row.items() if column in parameters}
        opening = self._awaited(self._environment.reset(**row))
        return _reply(opening[0] if isinstance(opening, tuple) else opening or "")

    def call(self, calls: Sequence[tuple[str, Mapping[str, object]]]) -> list[Reply]:
        """Plain tools run in their order, and async ones side by side."""
        offered = self._offered()
        results = [_attempted(offered, name, arguments) for name, arguments in calls]
        if not any(map(inspect.iscoroutine, results)):
            return list(map(_result, results))

        async def together() -> list[Any]:
            each = [one if inspect.iscoroutine(one) else asyncio.sleep(0, one) for one in results]
            return [*await asyncio.gather(*each, return_exceptions=True)]

        return list(map(_result, self._runner.run(together())))

    def step(self, text: str) -> list[Reply]:
        observation, reward, *ends = self._awaited(self._environment.step(text))
        self._reward += float(reward or 0)
        done = any(end for end in ends if not isinstance(end, Mapping))
        return [_reply("" if observation is None else observation)._replace(done=done)]

    def finish(self, keep: bool) -> tuple[float | None, bytes]:
        """The environment's reward, and if it is to `keep`, a copy of it for reward functions."""
        environment, reward = self._environment, None
        if hasattr(environment, "get_reward"):
            reward = self._awaited(environment.get_reward())
        if hasattr(environment, "step"):
            reward = self._reward + (reward or 0)
        copy = _copy(environment) if keep and environment is not None else b""
        return None if reward is None else float(reward), copy

    def _choose(self, name: str) -> None:
        if self._makers and name not in self._made:
            random.seed(0)
            self._made[name] = self._makers[name]()
        self._environment = self._made.get(name)

    def _offered(self) -> dict[str, Callable[..., Any]]:
        tools = {getattr(tool, "__name__", ""): tool for tool in self._tools}
        if self._environment is None or hasattr(self._environment, "step"):
            return tools
        methods = inspect.getmembers(self._environment, inspect.ismethod)
        own = {name: one for name, one in methods if not name.startswith("_")}
        return tools | {name: own[name] for name in own if name not in ("reset", "get_reward")}

    def _awaited(self, result: Any) -> Any:
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def failure(cause: str) -> Reply:
    """In TRL's form, so that a model reads the same under either trainer."""
    return _reply({"error": cause})._replace(failed=True)


def _attempted(tools: Mapping[str, Any], name: str, arguments: Mapping[str, object]) -> object:
    try:
        return tools[name](**arguments) if name in tools else LookupError(f"Tool {name} not found.")
    except (Exception, SystemExit) as error:
        return error


def _result(value: object) -> Reply:
    return failure(str(value)) if isinstance(value, BaseException) else _reply(value)


def _reply(value: object) -> Reply:
    return Reply(str(value)[:_MOST_CHARACTERS].encode(errors="replace").decode())


def _load(place: Place, key: str) -> dict[str, Any]:
    """A name may stand for a list of tools, or as in TRL for environments by name."""
    try:
        found = named_in(*place, lambda value: callable(value) or isinstance(value, list | dict))
    except InputError as error:
        raise InputError(f"{key}: {place[0]} {error}") from None
    if isinstance(found, list):
        return {str(number): one for number, one in enumerate(found)}
    return found if isinstance(found, dict) else {"": found}


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise InputError(
            f"the tool `{getattr(tool, '__name__', tool)}` needs type hints, and a docstring that "
            f"describes each parameter under `Args:` ({error})"
        ) from None


def _copy(environment: object) -> bytes:
    """Without what cannot be sent, such as a connection."""
    state = {}
    for name, value in vars(environment).items():
        with suppress(Exception):
            state[name] = cloudpickle.dumps(value)
    return pickle.dumps((cloudpickle.dumps(type(environment)), state))


def main(connection: Connection) -> None:
    tools, environment = connection.recv()
    try:
        player = Player(tools, environment)
    except InputError as error:
        connection.send(str(error))
        return
    connection.send("")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks that end leave no zombies
    gc.freeze()  # The collector would write to every page that the forks share.
    while True:
        with Connection(recv_handle(connection)) as theirs:
            if pid := os.fork():
                connection.send(pid)
                continue
            try:
                connection.close()
                _serve(player, theirs, environment[0] if environment else "")
            finally:
                os._exit(0)


def _serve(player: Player, connection: Connection, path: str) -> None:
    """Answer each `(method, arguments)` with `(result, "")` or `(None, problem)`."""
    outlast_stop_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.set_inheritable(connection.fileno(), False)
    while True:
        method, arguments = connection.recv()
        try:
            answer = getattr(player, method)(*arguments), ""
        except InputError as error:
            answer = None, str(error)
        except (Exception, SystemExit) as error:
            answer = None, described(error, path)
        connection.send(answer)
