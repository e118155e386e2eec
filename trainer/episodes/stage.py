"""The trainer's side of the processes that run tools and environments."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from selectors import EVENT_READ, DefaultSelector
from typing import Any

import psutil

from trainer.cache import Stamp, stamp
from trainer.child import GONE, Child
from trainer.config import TrainerConfig
from trainer.episodes import host
from trainer.errors import InputError
from trainer.rewards.function import parse_function

SEATS = 256
"""The most episodes that one worker plays at a time. Each has a process."""
_IMPORT_TIMEOUT_S = 300


@dataclass(frozen=True)
class Lost:
    reason: str


class Stage:
    """A seat keeps its process, and so its environment, from one episode to the next."""

    def __init__(self, tools: Sequence[host.Place], environment: host.Place | None) -> None:
        self.environment = environment
        self._places = tools, environment
        self._seats: dict[int, tuple[Connection, int]] = {}
        self._start()
        offers = self.ask({0: ("describe",)}, _IMPORT_TIMEOUT_S)[0]
        self._clear(0)  # It has imported transformers, which the other seats are spared.
        if isinstance(offers, Lost):
            key = "rollout.environment" if environment else "rollout.tools"
            raise InputError(f"{key}: {offers.reason}")
        self.offers: dict[str, host.Offer] = offers

    def ask(self, requests: Mapping[int, tuple[Any, ...]], timeout_s: float) -> dict[int, Any]:
        """Have each seat's `Player` run a method, all at once. Gives its result, or `Lost`.

        The seats share the cores, so one has hung only when none has answered for `timeout_s`.
        """
        answers: dict[int, Any] = {}
        try:
            with DefaultSelector() as waiting:
                for seat, (method, *arguments) in requests.items():
                    connection = self._seat(seat)
                    with suppress(*GONE):  # Its answer shows that.
                        connection.send((method, arguments))
                    waiting.register(connection, EVENT_READ, seat)
                deadline = time.monotonic() + timeout_s
                while waiting.get_map() and (ready := waiting.select(deadline - time.monotonic())):
                    for key, _ in ready:
                        waiting.unregister(key.fileobj)
                        answers[key.data] = self._answer(key.data)
                    deadline = time.monotonic() + timeout_s
        finally:
            # Also on Ctrl-C: a late answer must not be taken for the next request's.
            for seat in requests.keys() - answers.keys():
                self._clear(seat)
        hung = Lost(f"hung: no answer within reward.timeout_s={timeout_s:g} seconds")
        return {seat: answers.get(seat, hung) for seat in requests}

    def _answer(self, seat: int) -> Any:
        try:
            result, problem = self._seats[seat][0].recv()
        except GONE:
            self._seats.pop(seat)[0].close()
            return Lost("ended its process")
        if problem:
            self._clear(seat)  # Whatever state it is in, the next episode gets a new one.
        return Lost(problem) if problem else result

    def _start(self) -> None:
        self._host = Child(host.main)
        connection = self._host.connection
        try:
            connection.send(self._places)
            late = f"importing the tools took over {_IMPORT_TIMEOUT_S} s"
            problem = connection.recv() if connection.poll(_IMPORT_TIMEOUT_S) else late
        except GONE:
            problem = "importing the tools or the environment ended their process"
        if problem:
            raise InputError(problem)

    def _seat(self, seat: int) -> Connection:
        if seat not in self._seats:
            if self._host.process.poll() is not None:
                self._start()
            ours, theirs = Pipe()
            with theirs:
                send_handle(self._host.connection, theirs.fileno(), self._host.process.pid)
                self._seats[seat] = ours, self._host.connection.recv()
        return self._seats[seat][0]

    def _clear(self, seat: int) -> None:
        if seat in self._seats:
            connection, pid = self._seats.pop(seat)
            with connection, suppress(psutil.Error):
                process = psutil.Process(pid)
                for one in [*process.children(recursive=True), process]:
                    one.kill()


def stage_for(config: TrainerConfig) -> Stage | None:
    """`None` for a run without tools or an environment. It is kept for the next trial."""
    if not config.has_episodes:
        return None
    named = config.rollout.environment
    tools = [parse_function(spec, "rollout.tools") for spec in config.tools]
    environment = [parse_function(named, "rollout.environment")] if named else []
    places = tuple((str(path), name) for path, name in (*tools, *environment))
    files = stamp([path for path, _ in (*tools, *environment)])
    return _stage(places[: len(tools)], places[-1] if named else None, files)


@lru_cache(maxsize=1)
def _stage(tools: tuple[host.Place, ...], environment: host.Place | None, files: Stamp) -> Stage:
    return Stage(tools, environment)
