"""Copies of everything that a rollback restores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trainer.algorithms.hold import Hold
from trainer.algorithms.shaping import Moments
from trainer.knobs import Knobs


@dataclass(frozen=True, slots=True)
class ScalarState:
    """The state that is not a tensor."""

    knobs: Knobs
    policy_step: int = 0
    kl_average: float | None = None
    reward_moments: Moments = Moments()  # noqa: RUF009 - it is frozen
    hold: Hold = Hold()  # noqa: RUF009


@dataclass(frozen=True, eq=False)
class Snapshot:
    tensors: Mapping[str, Tensor]
    """This worker's rows of the trainable weights and, unless left out, their moments."""
    optimizer_steps: Mapping[str, int]
    progress: ScalarState

    @property
    def weights_only(self) -> bool:
        return all(map(is_weight, self.tensors))

    def without_moments(self) -> "Snapshot":
        return replace(self, tensors={k: v for k, v in self.tensors.items() if is_weight(k)})

    def copied_to_host(self) -> "Snapshot":
        """NumPy asks for huge pages, which makes the copy several times cheaper.

        Pinned memory would be faster to fill from a GPU, but PyTorch rounds each block of it up to
        a power of two, and never gives it back.
        """
        host = {k: torch.from_numpy(np.empty(v.shape, np.float32)) for k, v in self.tensors.items()}
        copy_tensors(self.tensors, host)
        return replace(self, tensors=host)


def is_weight(name: str) -> bool:
    """Tensors are named OWNER/KIND/PARAMETER."""
    return name.split("/")[1] == "weight"


def copy_tensors(source: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
    torch._foreach_copy_([target[name] for name in source], list(source.values()))
