"""Statistics of a batch, over its tokens and within its groups."""

import torch
from torch import Tensor


def whiten(values_BT: Tensor, mask_BT: Tensor) -> Tensor:
    """Zero mean and unit variance over the real tokens. A lone token has nothing to beat."""
    values_N = values_BT[mask_BT]
    if len(values_N) < 2:
        return torch.zeros_like(values_BT)
    return (values_BT - values_N.mean()) * torch.rsqrt(values_N.var() + 1e-8)


def group_sums(values_B: Tensor, groups_B: Tensor) -> Tensor:
    return torch.bincount(groups_B, values_B)[groups_B]


def pool_lone(groups_B: Tensor) -> Tensor:
    """Responses without a sibling, as when PPO falls back to GRPO, are compared with each other."""
    return torch.where(torch.bincount(groups_B)[groups_B] > 1, groups_B + 1, 0)


def against_group(returns_B: Tensor, groups_B: Tensor) -> tuple[Tensor, Tensor]:
    """Each return less the mean of its group, and the size of that group."""
    # Rounding in a float32 mean, divided by a spread of zero, would pass for a signal.
    precise_B, sizes_B = returns_B.double(), torch.bincount(groups_B)[groups_B]
    return precise_B - group_sums(precise_B, groups_B) / sizes_B, sizes_B


def explained_variance(values_N: Tensor, returns_N: Tensor) -> float | None:
    if len(returns_N) < 2:
        return None
    return float(1 - (returns_N - values_N).var() / (returns_N.var() + 1e-5))
