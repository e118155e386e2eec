"""Where the weights live. This base keeps a whole copy on every worker, as DDP does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.parallel.group import Group


class WeightLayout:
    sharded = False

    def __init__(self, group: Group) -> None:
        self.group = group

    def place(self, root: nn.Module, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
        """Divide a model's weights between the workers, who gather them in `dtype`."""

    def whole(self, root: nn.Module) -> AbstractContextManager[None]:
        """All workers enter this together; inside, each may run the model as often as it likes."""
        return nullcontext()

    def local(self, tensor: Tensor) -> Tensor:
        """The part of a weight or gradient that this worker holds, sharing its memory."""
        tensor = tensor.detach()
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def gathered(self, tensor: Tensor) -> Tensor:
        """The whole of one weight. All workers call this together."""
        tensor = tensor.detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def is_shard(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def idle_passes(self, passes: int) -> int:
        """How many backward passes without a loss this worker must add to keep up with the rest."""
        return 0
