"""Applies `autotune.process.redaction` to settings, whose fields may mark them as wholly secret."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from autotune.config import keys
from autotune.process.redaction import hide, is_secret_name, remember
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
    """A recorded command line, whose values are text or JSON."""
    return hide([_hide_override(argument) for argument in arguments])


def _hide_override(argument: str) -> str:
    written, equals, text = argument.partition("=")
    value: object = text
    with suppress(ValueError):
        value = json.loads(text)
    shown = _hide_nested(written.lstrip("+").removeprefix("base."), value)
    if not equals or shown == value:
        return argument
    return f"{written}={shown if isinstance(shown, str) else json.dumps(shown)}"


def _hide_nested(key: str, value: object) -> object:
    if isinstance(value, dict):
        return {name: _hide_nested(f"{key}.{name}", item) for name, item in value.items()}
    return hide_settings({key: value})[key]


def _is_secret(key: str) -> bool:
    """An entry such as `reward.function_kwargs.headers.X-Team` is known by the name above it."""
    above = key.split(".")[1:-1] if keys.open_parent(key) else []
    return keys.marked(key, Is.SECRET) or any(map(is_secret_name, above))
