"""Phi's LongRoPE, which encodes every position anew once a text outgrows the original context.

transformers decides that by a batch's longest row. Here each token is predicted as if the text
before it stood alone, as in `generate`, so that neither a cache nor other rows change the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Run = Callable[[Tensor, Tensor, Tensor, Any], tuple[Tensor, Any]]
"""From tokens, the whole mask, the whole positions and a cache, to states and the grown cache."""


@dataclass
class Caches:
    tokens_BL: Tensor
    short: Any = None
    long: Any = None
    """Only while some row is past the original context."""

    def reorder_cache(self, rows: Tensor) -> None:
        self.tokens_BL = self.tokens_BL[rows]
        for cache in (self.short, self.long):
            if cache is not None:
                cache.reorder_cache(rows)


def by_own_length(
    run: Run, context: int, tokens_BL: Tensor, mask_BL: Tensor, positions_BL: Tensor, old: Any
) -> tuple[Tensor, Caches]:
    old, new = old or Caches(tokens_BL[:, :0]), tokens_BL.shape[1]
    all_BL = torch.cat([old.tokens_BL, tokens_BL], 1)
    near_BLH, short = run(tokens_BL, mask_BL, positions_BL.clamp(max=context - 1), old.short)
    beyond_BL = positions_BL[:, -new:] >= context
    if not beyond_BL.any():
        return near_BLH, Caches(all_BL, short)
    far_BLH, long = run(all_BL if old.long is None else tokens_BL, mask_BL, positions_BL, old.long)
    return far_BLH[:, -new:].where(beyond_BL[..., None], near_BLH), Caches(all_BL, short, long)
