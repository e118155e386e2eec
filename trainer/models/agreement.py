"""The check at load time that a fast path computes what the model's own code does."""

import logging

import torch
from torch import Tensor

from trainer.models.placement import Placement

_log = logging.getLogger(__name__)


def agrees(fast: Tensor, own: Tensor, placement: Placement) -> bool:
    """Loose enough for rounding that differs through many layers, and for no more."""
    tolerance = 1e-3 if placement.dtype == torch.float32 else 5e-2
    return bool((fast.float() - own.float()).norm() <= tolerance * own.float().norm())


def trusted(fast: Tensor, own: Tensor, placement: Placement, name: str) -> bool:
    if agrees(fast, own, placement):
        return True
    _log.warning("The fast path does not reproduce %s, so it takes the slower plain one.", name)
    return False
