"""Carries the user's reward code, and the judge's key, to workers on other machines."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainer.rewards.config import RewardConfig
from trainer.rewards.function import names_function, parse_function


@dataclass(frozen=True)
class _Code:
    path: Path
    function: str
    sources: dict[Path, bytes]
    """The file and the neighbours that it imports, relative to its folder."""


@dataclass(frozen=True)
class Shipment:
    code: dict[str, _Code]
    """By the key under `reward` that names it."""
    environment: dict[str, str] = field(repr=False)


def pack(config: RewardConfig) -> Shipment:
    code = {}
    for key, name in (("function", config.function), ("monitor", config.monitor)):
        if name and (key == "function" or names_function(name)):
            path, function = parse_function(name, f"reward.{key}")
            code[key] = _Code(path.absolute(), function, _with_imports(path.absolute()))
    wanted = config.judge.api_key_env
    return Shipment(code, {name: value for name, value in os.environ.items() if name == wanted})


def unpack(shipment: Shipment, config: RewardConfig, scratch: Path) -> RewardConfig:
    """Code that this machine already has runs in place, where its data files are too."""
    os.environ.update(shipment.environment)
    located = {}
    for key, code in shipment.code.items():
        folder = code.path.parent
        if not all(_holds(folder / name, source) for name, source in code.sources.items()):
            folder = scratch / key
            for name, source in code.sources.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(source)
        located[key] = f"{folder / code.path.name}:{code.function}"
    return config.model_copy(update=located)


def _holds(path: Path, source: bytes) -> bool:
    return os.access(path, os.R_OK) and path.read_bytes() == source


def _with_imports(path: Path) -> dict[Path, bytes]:
    folder, sources, waiting = path.parent, dict[Path, bytes](), [path]
    while waiting:
        file = waiting.pop()
        if file.is_file() and (name := file.relative_to(folder)) not in sources:
            sources[name] = file.read_bytes()
            for module in _imported(sources[name]):
                waiting += [folder / f"{module}.py", *(folder / module).rglob("*.py")]
    return sources


def _imported(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Loading the file reports it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
