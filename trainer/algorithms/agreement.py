"""Whether a fresh batch bears out the optimizer's last step.

No update has seen a fresh batch, so it is held-out data for all of them. If its gradient points the
way that the last step went, that step stopped short; if it points back, the step overshot.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_PIECE = 2**22
"""Values handled at once, so that an embedding table needs no second copy of itself."""


def agreement_sums(tensors: Iterable[tuple[Tensor, Tensor, Tensor]], epsilon: float) -> Tensor:
    """From each weight's gradient and Adam's two moments. Workers' sums add up."""
    sums = []
    for three in tensors:
        for gradient, mean, square in zip(*(t.flatten().split(_PIECE) for t in three), strict=True):
            step = mean.float() / square.float().sqrt().add_(epsilon)
            pair = torch.stack([gradient.float(), step])
            sums.append(pair @ pair.T)
    return torch.stack(sums).double().sum(0)


def agreement(sums: Tensor) -> float | None:
    """The cosine between the gradient and the last step; `None` where either is zero."""
    (gradient, product), (_, step) = sums.tolist()
    scale = math.sqrt(gradient * step)
    return product / scale if 0 < scale < math.inf else None
