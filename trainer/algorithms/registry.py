"""The algorithms and policy losses by name, with what each needs. It does not import torch.

A name is one of the tables', or a user's `file.py:name`.
"""

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import InputError


@dataclass(frozen=True)
class Algorithm:
    title: str
    estimator: str
    """`module:function`, under `trainer.algorithms.advantages`; or `file.py:name`."""
    needs_critic: bool = False
    needs_groups: bool = False
    """Whether it compares the responses to one prompt."""
    reads: tuple[str, ...] = ()
    """Which of `gamma`, `lam` and `divide_by_std`, under `advantage`, it uses."""


ALGORITHMS = {
    "ppo": Algorithm("PPO", "gae:estimate", needs_critic=True, reads=("gamma", "lam")),
    "grpo": Algorithm("GRPO", "grpo:estimate", needs_groups=True, reads=("divide_by_std",)),
    "rloo": Algorithm("RLOO", "rloo:estimate", needs_groups=True),
    "reinforce++": Algorithm("REINFORCE++", "reinforce:estimate", reads=("gamma",)),
    "reinforce++-baseline": Algorithm(
        "REINFORCE++-baseline", "reinforce:with_baseline", needs_groups=True
    ),
}
LOSSES = {"clip": False, "gspo": True, "cispo": False}
"""Each module under `trainer.algorithms.losses`, and whether it `needs_responses`."""
_decorators: dict[str, set[str]] = {}
"""As last read, so that a run is not changed by its file being moved or half saved."""


def algorithm_named(name: str) -> Algorithm:
    """A user's estimator says what it needs by its decorators, read here without running it."""
    if not (place := in_file(name)):
        return ALGORITHMS[name]
    with suppress(OSError, SyntaxError, ValueError):
        nodes = ast.parse(place[0].read_bytes()).body
        own = [one for one in nodes if isinstance(one, ast.FunctionDef) and one.name == place[1]]
        marks = (ast.unparse(mark) for one in own for mark in one.decorator_list)
        _decorators[name] = {mark.rpartition(".")[2] for mark in marks}
    needs = _decorators.get(name, set())
    return Algorithm(
        f"`{place[1]}`",
        name,
        needs_critic="needs_critic" in needs,
        needs_groups="needs_groups" in needs,
        reads=("gamma", "lam", "divide_by_std"),
    )


def needs_responses(loss: str) -> bool:
    """Whether a token's loss depends on the rest of its response, as a user's may."""
    return LOSSES.get(loss, True)


def in_file(name: str) -> tuple[Path, str] | None:
    """The file and the function, if this is a `file.py:name`."""
    found = re.fullmatch(r"(.+\.py):(\w+)", name)
    return (Path(found[1]).expanduser(), found[2]) if found else None


def known_name(name: str, built_in: Collection[str]) -> str:
    if name in built_in or in_file(name):
        return name
    if name in LOSSES:
        raise ValueError(f"that is a policy loss; set `actor.loss: {name}`, with `algorithm: grpo`")
    raise ValueError(f"it should be {', '.join(built_in)} or your own `file.py:name`")


def check_file(key: str, name: str) -> None:
    """What can be found wrong with a user's file without importing it."""
    if place := in_file(name):
        try:
            ast.parse(place[0].read_bytes(), place[0].name)
        except OSError as error:
            raise InputError(f"{key}: {place[0]} cannot be read: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{key}: {place[0]} is not valid Python: {error}") from None
