"""Attention over packed tokens: the one place where they are laid out in padded lanes.

Shapes here: R lanes of S slots, of which the last Q ask queries.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from trainer.models.packed.trunk import Heads


@dataclass(frozen=True)
class Lanes:
    """The input of one attention call."""

    tokens_RS: Tensor
    """The packed token in each slot. Empty slots hold token 0, and nothing reads their result."""
    mask_R1QS: Tensor | None = None
    """Added to the scores; plain causal attention if absent, which the fused kernels prefer."""
    silent: int = 0
    """Leading slots that offer keys and values only."""

    def attend(self, heads: Heads, qkv_MXD: Tensor) -> Tensor:
        slots = qkv_MXD.index_select(0, self.tokens_RS.view(-1)).unflatten(0, self.tokens_RS.shape)
        q, k, v = (part.transpose(1, 2) for part in heads.split(slots, 2))
        mixed_RAQD = scaled_dot_product_attention(
            q[:, :, self.silent :] if self.silent else q,
            k,
            v,
            self.mask_R1QS,
            is_causal=self.mask_R1QS is None,
            enable_gqa=heads.keys != heads.queries,
        )
        return mixed_RAQD.transpose(1, 2).reshape(-1, heads.queries * heads.size)


@dataclass(frozen=True)
class PackedAttention:
    heads: Heads
    calls: tuple[Lanes, ...]
    results_M: Tensor
    """For each token, its place among the queries of all calls."""

    def __call__(self, qkv_MXD: Tensor) -> Tensor:
        mixed = [lanes.attend(self.heads, qkv_MXD) for lanes in self.calls]
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).index_select(0, self.results_M)


def additive(allowed: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """SDPA would convert a boolean mask again in every layer."""
    return torch.where(allowed, 0.0, -torch.inf).to(dtype)
