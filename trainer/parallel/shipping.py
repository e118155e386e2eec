"""Carries the user's code, and the judge's key, to workers on other machines."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.config import TrainerConfig
from trainer.rewards.function import names_function, parse_function
from trainer.rewards.imports import with_imports
from trainer.section import Is, Section


@dataclass(frozen=True)
class Shipment:
    code: dict[str, tuple[Path, str, dict[Path, bytes]]]
    """For each `file.py:name`: the file, the name, and the sources that it needs."""
    environment: dict[str, str] = field(repr=False)


def pack(config: TrainerConfig) -> Shipment:
    code = {}

    def read(spec: str) -> str:
        path, function = parse_function(spec, "the code to ship")
        code[spec] = path, function, with_imports(path)
        return spec

    _each_spec(config, read)
    wanted = config.reward.judge.api_key_env
    return Shipment(code, {name: value for name, value in os.environ.items() if name == wanted})


def unpack(shipment: Shipment, config: TrainerConfig, scratch: Path) -> TrainerConfig:
    """Code that this machine already has runs in place, where its data files are too."""
    os.environ.update(shipment.environment)

    def locate(spec: str) -> str:
        file, function, sources = shipment.code[spec]
        if all(_holds(path, source) for path, source in sources.items()):
            return f"{file}:{function}"
        for path, source in sources.items():
            copy = scratch.joinpath(*path.parts[1:])
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.touch(0o600)  # Code may hold a key.
            copy.write_bytes(source)
        return f"{scratch.joinpath(*file.parts[1:])}:{function}"

    located: TrainerConfig = _each_spec(config, locate)
    return located


def _each_spec(value: Any, change: Callable[[str], str], names_files: bool = False) -> Any:
    if isinstance(value, Section):
        facts = {name: one.metadata for name, one in type(value).model_fields.items()}
        update = {
            k: _each_spec(v, change, Is.PATH in facts[k] or Is.CODE in facts[k]) for k, v in value
        }
        return value.model_copy(update=update)
    if isinstance(value, tuple):
        return tuple(_each_spec(item, change, names_files) for item in value)
    return (
        change(value) if names_files and isinstance(value, str) and names_function(value) else value
    )


def _holds(path: Path, source: bytes) -> bool:
    return os.access(path, os.R_OK) and path.read_bytes() == source
