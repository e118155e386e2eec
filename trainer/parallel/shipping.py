"""Carries the user's code, and the judge's key, to workers on other machines."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from trainer.config import TrainerConfig
from trainer.rewards.function import names_function, parse_function
from trainer.rewards.imports import import_root, with_imports


@dataclass(frozen=True)
class _Code:
    root: Path
    path: Path
    function: str
    sources: dict[Path, bytes]
    """The file and the neighbours that it imports, all of them under `root`."""


@dataclass(frozen=True)
class Shipment:
    code: dict[str, _Code]
    """By the `file.py:name` that the config gives."""
    environment: dict[str, str] = field(repr=False)


def pack(config: TrainerConfig) -> Shipment:
    reward = config.reward
    others = {
        "reward.monitor": reward.monitor,
        "algorithm": config.algorithm,
        "actor.loss": config.actor.loss,
    }
    specs = [("reward.function", spec) for spec in reward.functions]
    specs += [(key, spec) for key, spec in others.items() if spec and names_function(spec)]
    code = {}
    for key, spec in specs:
        path, function = parse_function(spec, key)
        code[spec] = _Code(import_root(path), path, function, with_imports(path))
    wanted = reward.judge.api_key_env
    return Shipment(code, {name: value for name, value in os.environ.items() if name == wanted})


def unpack(shipment: Shipment, config: TrainerConfig, scratch: Path) -> TrainerConfig:
    """Code that this machine already has runs in place, where its data files are too."""
    os.environ.update(shipment.environment)
    located, roots = {}, [code.root for code in shipment.code.values()]
    for spec, code in shipment.code.items():
        folder = code.root
        if not all(_holds(path, source) for path, source in code.sources.items()):
            folder = scratch / f"code-{roots.index(folder)}"
            for path, source in code.sources.items():
                copy = folder / path.relative_to(code.root)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.touch(0o600)  # Code may hold a key.
                copy.write_bytes(source)
        located[spec] = f"{folder / code.path.relative_to(code.root)}:{code.function}"
    functions = tuple(located[spec] for spec in config.reward.functions)
    function = functions[0] if len(functions) == 1 else functions or None
    monitor = located.get(config.reward.monitor or "", config.reward.monitor)
    loss = located.get(config.actor.loss, config.actor.loss)
    return config.model_copy(
        update={
            "reward": config.reward.model_copy(update={"function": function, "monitor": monitor}),
            "algorithm": located.get(config.algorithm, config.algorithm),
            "actor": config.actor.model_copy(update={"loss": loss}),
        }
    )


def _holds(path: Path, source: bytes) -> bool:
    return os.access(path, os.R_OK) and path.read_bytes() == source
