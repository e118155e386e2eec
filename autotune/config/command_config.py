"""Settings under `outside`, for a trainer that `command` starts."""

import json
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveFloat

from trainer.section import Is, Section


def _text(value: object) -> object:
    """YAML reads `8` as a number, and an unquoted `{actor.lr}` as a mapping."""
    if isinstance(value, Mapping) and list(value.values()) == [None]:
        return "{" + str(next(iter(value))) + "}"
    return json.dumps(value) if isinstance(value, int | float) else value


def _arguments(value: object) -> object:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("it must list the program and each argument, as no shell is run")
    return tuple(map(_text, value))


Arguments = Annotated[tuple[str, ...], BeforeValidator(_arguments)]
OutsideValue = bool | int | float | str | list[int] | list[float] | list[str] | None


class CommandConfig(Section):
    resume_command: Annotated[Arguments | None, Is.BASIC] = None
    """Restarts the trainer from `{checkpoint}`. Without it, the watchdog can only stop the run."""
    values: dict[str, OutsideValue] = {}  # noqa: RUF012 - pydantic copies defaults
    """Settings of the trainer that we have no key for. Each is a placeholder, and can be swept."""
    env: Annotated[dict[str, Annotated[str, BeforeValidator(_text)]], Is.SECRET] = {}  # noqa: RUF012
    """Variables added to the trainer's environment, with placeholders."""
    cwd: Annotated[str | None, Is.PATH] = None
    """The folder that the trainer runs in; the working directory if unset."""
    score: Literal["auto", "validation", "reward"] = "auto"
    """What ranks the run. `auto` is validation if the trainer prints it, else recent reward."""
    score_sets: tuple[str, ...] = ()
    """The validation sets whose mean is the score, by their names in `score/NAME`; all if empty."""
    silence_s: PositiveFloat | None = None
    """A trainer that prints nothing for this long counts as hung, and is ended."""
    grace_s: NonNegativeFloat = 20
    """Time between asking the trainer's processes to end and killing them."""
    max_restarts: NonNegativeInt = 2
    """Times that `resume_command` follows a hang, a pre-emption or a communication failure."""
