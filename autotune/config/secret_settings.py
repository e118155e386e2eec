"""Applies `autotune.redaction` to settings, whose fields may mark them as wholly secret."""

from collections.abc import Mapping
from typing import TypeVar

from autotune.config import keys
from autotune.redaction import HIDDEN, hide, is_secret_name, remember
from trainer.section import Is

_Value = TypeVar("_Value")


def hide_settings(flat: Mapping[str, _Value]) -> dict[str, _Value]:
    remember_settings(flat)
    return {key: hide(value, key, wholly=_is_secret(key)) for key, value in flat.items()}


def remember_settings(flat: Mapping[str, object]) -> None:
    for key, value in flat.items():
        key = key.removeprefix("parameters.")
        remember(value, key, wholly=_is_secret(key))


def hide_arguments(arguments: list[str]) -> list[str]:
    """A command line of ours. An override of a section that holds a secret is hidden too."""
    shown = []
    for argument in hide(arguments):
        key = argument.partition("=")[0].lstrip("+").removeprefix("base.")
        holds_one = any(
            k.startswith(f"{key}.") and keys.marked(k, Is.SECRET) for k in keys.fields()
        )
        is_secret = "=" in argument and (holds_one or _is_secret(key))
        shown.append(f"{key}={HIDDEN}" if is_secret else argument)
    return shown


def _is_secret(key: str) -> bool:
    """An entry such as `reward.function_kwargs.headers.X-Team` is known by the name above it."""
    above = key.split(".")[1:-1] if keys.open_parent(key) else []
    return keys.marked(key, Is.SECRET) or any(map(is_secret_name, above))
