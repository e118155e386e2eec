"""A process in which users' reward functions run.

Sent a function's place alone, it loads it and answers with its signature, or with the problem. Sent
calls too, it answers each with `(number, None)` as it starts and `(number, outcomes)` as it ends.
"""

import asyncio
from collections.abc import Awaitable, Iterator
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from trainer.errors import InputError
from trainer.rewards.reward import Unscored
from trainer.rewards.user_function import UserFunction

CONCURRENT_CALLS = 32


def main(connection: Connection) -> None:
    load = cache(UserFunction)
    # One loop for the whole run, since clients that a function keeps are bound to it.
    with asyncio.Runner() as runner:
        while True:
            place, calls, timeout_s = connection.recv()
            try:
                function = load(*place)
            except InputError as error:
                connection.send(str(error))
                continue
            if not calls:
                connection.send(function.signature)
            elif waiting := dict(_call_each(function, calls, connection)):
                runner.run(_await_all(waiting, connection, timeout_s))


def too_slow(timeout_s: float) -> Unscored:
    return Unscored(f"hung: no answer within reward.timeout_s={timeout_s:g} seconds")


def _call_each(
    function: UserFunction, calls: list[tuple[int, dict[str, Any], int]], connection: Connection
) -> Iterator[tuple[int, Awaitable[object]]]:
    """Yields the results that have yet to be awaited."""
    for number, arguments, count in calls:
        connection.send((number, None))
        if isinstance(result := function(arguments, count), Awaitable):
            yield number, result
        else:
            connection.send((number, result))


async def _await_all(
    waiting: dict[int, Awaitable[object]], connection: Connection, timeout_s: float
) -> None:
    slots = asyncio.Semaphore(CONCURRENT_CALLS)

    async def finish(number: int) -> None:
        async with slots:
            connection.send((number, None))
            try:
                outcomes = await asyncio.wait_for(waiting[number], timeout_s)
            except TimeoutError:
                outcomes = too_slow(timeout_s)
            connection.send((number, outcomes))

    await asyncio.gather(*map(finish, waiting))
