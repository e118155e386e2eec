"""A snapshot on disk: one safetensors file for each shard, and a JSON file that is written last.

Shards are runs of rows, so any number of workers can read what any other number wrote.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer.errors import InputError
from trainer.models.loading import text_name
from trainer.parallel.group import Group, rows_of
from trainer.state.position import Position
from trainer.state.snapshots import ScalarState, Snapshot, is_weight

Shape = tuple[int, ...]
_MANIFEST = "trainer.json"


@dataclass(frozen=True)
class _Manifest:
    format: Literal[1]
    shards: int
    position: Position
    progress: ScalarState
    optimizer_steps: dict[str, int]


_manifests = TypeAdapter(_Manifest)


def write_checkpoint(folder: Path, state: Snapshot, position: Position, group: Group) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if group.rank == 0:
        (folder / _MANIFEST).unlink(missing_ok=True)
    own = {name: tensor.cpu().contiguous() for name, tensor in state.tensors.items()}
    save_file(own, _shard_path(folder, group.rank, group.size))
    group.gather([])  # The manifest vouches for every shard, so it waits for them all.
    if not all(_shard_path(folder, rank, group.size).exists() for rank in range(group.size)):
        raise InputError(f"The workers' machines do not share {folder}: use a folder that they do.")
    if group.rank == 0:
        steps = dict(state.optimizer_steps)
        manifest = _Manifest(1, group.size, position, state.progress, steps)
        (folder / _MANIFEST).write_bytes(_manifests.dump_json(manifest, indent=2))


def read_checkpoint(
    folder: Path, shapes: Mapping[str, Shape], group: Group
) -> tuple[Snapshot, Position]:
    try:
        manifest = _manifests.validate_json((folder / _MANIFEST).read_bytes())
        with ExitStack() as stack:
            paths = [_shard_path(folder, rank, manifest.shards) for rank in range(manifest.shards)]
            shards = [stack.enter_context(safe_open(path, "pt")) for path in paths]
            if all(map(is_weight, shards[0].keys())):
                shapes = {name: shape for name, shape in shapes.items() if is_weight(name)}
            saved = {text_name(name): name for name in list(shards[0].keys())}
            names = {name: saved.get(text_name(name), name) for name in shapes}
            _check_fit(folder, shards, {names[name]: shapes[name] for name in shapes})
            tensors = {name: _read(shards, names[name], shapes[name], group) for name in shapes}
    except (OSError, ValidationError, SafetensorError) as error:
        raise InputError(f"The checkpoint in {folder} is incomplete or damaged: {error}") from error
    return Snapshot(tensors, manifest.optimizer_steps, manifest.progress), manifest.position


def _check_fit(folder: Path, shards: list[Any], shapes: Mapping[str, Shape]) -> None:
    saved = set(shards[0].keys())
    for name, shape in shapes.items():
        parts = [shard.get_slice(name).get_shape() for shard in shards if name in saved]
        if not parts or (sum(part[0] for part in parts), *parts[0][1:]) != shape:
            raise InputError(
                f"The checkpoint in {folder} has no `{name}` of shape {shape}: it was written "
                "with another model, LoRA rank, algorithm or critic."
            )


def _read(shards: list[Any], name: str, shape: Shape, group: Group) -> Tensor:
    wanted = rows_of(shape[0], group.rank, group.size)
    pieces = []
    for rank, shard in enumerate(shards):
        held = rows_of(shape[0], rank, len(shards))
        start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
        if start < stop:
            pieces.append(shard.get_slice(name)[start - held.start : stop - held.start])
    return torch.cat(pieces) if pieces else torch.empty(0, *shape[1:])


def _shard_path(folder: Path, rank: int, shards: int) -> Path:
    return folder / f"shard-{rank}-of-{shards}.safetensors"
