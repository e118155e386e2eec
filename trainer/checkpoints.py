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
from trainer.order import Position
from trainer.parallel.group import Group
from trainer.snapshots import Progress, Snapshot

_MANIFEST = "trainer.json"


@dataclass(frozen=True)
class Extent:
    """The shape of a whole tensor, and whether the workers each hold only some of its rows."""

    shape: tuple[int, ...]
    sharded: bool


@dataclass(frozen=True)
class _Manifest:
    format: Literal[1]
    shards: int
    position: Position
    progress: Progress
    optimizer_steps: dict[str, int]


_manifests = TypeAdapter(_Manifest)


def write_checkpoint(
    folder: Path, state: Snapshot, position: Position, extents: Mapping[str, Extent], group: Group
) -> None:
    """Every worker writes its rows of every tensor, also of those that it holds whole."""
    folder.mkdir(parents=True, exist_ok=True)
    if group.rank == 0:
        (folder / _MANIFEST).unlink(missing_ok=True)
    own = {}
    for name, tensor in state.tensors.items():
        rows = _rows(_length(extents[name]), group.rank, group.size)
        held = tensor if extents[name].sharded else torch.atleast_1d(tensor)[rows.start : rows.stop]
        own[name] = held.cpu().contiguous()
    save_file(own, _shard_path(folder, group.rank, group.size))
    group.gather([])  # The manifest vouches for every shard, so it waits for them all.
    if not all(_shard_path(folder, rank, group.size).exists() for rank in range(group.size)):
        raise InputError(f"The workers' machines do not share {folder}: use a folder that they do.")
    if group.rank == 0:
        steps = dict(state.optimizer_steps)
        manifest = _Manifest(1, group.size, position, state.progress, steps)
        (folder / _MANIFEST).write_bytes(_manifests.dump_json(manifest, indent=2))


def read_checkpoint(
    folder: Path, extents: Mapping[str, Extent], group: Group
) -> tuple[Snapshot, Position]:
    try:
        manifest = _manifests.validate_json((folder / _MANIFEST).read_bytes())
        with ExitStack() as stack:
            paths = [_shard_path(folder, rank, manifest.shards) for rank in range(manifest.shards)]
            shards = [stack.enter_context(safe_open(path, "pt")) for path in paths]
            _check_fit(folder, shards, extents)
            tensors = {name: _read(shards, name, extent, group) for name, extent in extents.items()}
    except (OSError, ValidationError, SafetensorError) as error:
        raise InputError(f"The checkpoint in {folder} is incomplete or damaged: {error}") from error
    return Snapshot(tensors, manifest.optimizer_steps, manifest.progress), manifest.position


def _check_fit(folder: Path, shards: list[Any], extents: Mapping[str, Extent]) -> None:
    saved = set(shards[0].keys())
    for name, extent in extents.items():
        shapes = [shard.get_slice(name).get_shape() for shard in shards if name in saved]
        whole = (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes else None
        if whole != (extent.shape or (1,)):
            raise InputError(
                f"The checkpoint in {folder} has no `{name}` of shape {extent.shape}: it was "
                "written with another model, LoRA rank, algorithm or critic."
            )


def _read(shards: list[Any], name: str, extent: Extent, group: Group) -> Tensor:
    length = _length(extent)
    wanted = _rows(length, group.rank, group.size) if extent.sharded else range(length)
    pieces = []
    for rank, shard in enumerate(shards):
        held = _rows(length, rank, len(shards))
        start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
        if start < stop:
            pieces.append(shard.get_slice(name)[start - held.start : stop - held.start])
    rows = torch.cat(pieces) if pieces else torch.empty(0, *extent.shape[1:])
    return rows if extent.sharded else rows.reshape(extent.shape)


def _length(extent: Extent) -> int:
    return extent.shape[0] if extent.shape else 1


def _rows(length: int, rank: int, shards: int) -> range:
    """The rows that `torch.chunk`, and so FSDP2, gives to a rank."""
    size = -(-length // shards)
    return range(min(rank * size, length), min((rank + 1) * size, length))


def _shard_path(folder: Path, rank: int, shards: int) -> Path:
    return folder / f"shard-{rank}-of-{shards}.safetensors"
