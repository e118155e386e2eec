"""Copies of everything that a rollback restores."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.algorithms.shaping import Moments
from trainer.interface import Knobs


@dataclass(frozen=True, slots=True)
class ScalarState:
    """The state that is not a tensor."""

    knobs: Knobs
    policy_step: int = 0
    kl_average: float | None = None
    reward_moments: Moments = Moments()  # noqa: RUF009 - it is frozen


@dataclass(frozen=True, eq=False)
class Snapshot:
    tensors: Mapping[str, Tensor]
    """This worker's rows of the trainable weights and their moments."""
    optimizer_steps: Mapping[str, int]
    progress: ScalarState


class SnapshotTaker:
    """Reuses the memory of a snapshot that was dropped: fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._spare: list[dict[str, Tensor]] = []

    def take(self, live: Snapshot) -> Snapshot:
        tensors = self._spare.pop() if self._spare else _host_buffers(live.tensors)
        copy_tensors(live.tensors, tensors)
        snapshot = Snapshot(tensors, live.optimizer_steps, live.progress)
        weakref.finalize(snapshot, _keep_spare, weakref.ref(self), tensors)
        return snapshot


def _keep_spare(owner: weakref.ref[SnapshotTaker], tensors: dict[str, Tensor]) -> None:
    if taker := owner():
        taker._spare[:] = [tensors]


def _host_buffers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: _host_buffer(tensor) for name, tensor in tensors.items()}


def _host_buffer(like: Tensor) -> Tensor:
    if like.is_cuda or like.dtype != torch.float32:
        return torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
    # NumPy asks for huge pages, which makes the first copy several times cheaper.
    return torch.from_numpy(np.empty(like.shape, np.float32))


def copy_tensors(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    torch._foreach_copy_(list(target.values()), [source[name] for name in target])
