"""How much better each token did than expected: GAE for PPO, group comparison for GRPO."""

import torch
from torch import Tensor


def gae(
    rewards_BT: Tensor, values_BT: Tensor, mask_BT: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Advantages, not yet whitened, and returns. Masked positions pass the future through."""
    next_value_B = advantage_B = torch.zeros_like(values_BT[:, 0])
    columns = []
    steps = zip(rewards_BT.unbind(1), values_BT.unbind(1), mask_BT.unbind(1), strict=True)
    for reward_B, value_B, real_B in reversed(list(steps)):
        surprise_B = reward_B + gamma * next_value_B - value_B
        advantage_B = torch.where(real_B, surprise_B + gamma * lam * advantage_B, advantage_B)
        next_value_B = torch.where(real_B, value_B, next_value_B)
        columns.append(advantage_B)
    advantages_BT = torch.stack(columns[::-1], dim=1)
    return advantages_BT, advantages_BT + values_BT


def whiten(values_BT: Tensor, mask_BT: Tensor) -> Tensor:
    """Zero mean and unit variance over the real tokens. A lone token has nothing to beat."""
    values_N = values_BT[mask_BT]
    if len(values_N) < 2:
        return torch.zeros_like(values_BT)
    return (values_BT - values_N.mean()) * torch.rsqrt(values_N.var() + 1e-8)


def grpo(returns_B: Tensor, groups_B: Tensor, divide_by_std: bool) -> Tensor:
    """Each return against the others of its group. A group of one has mean 0 and spread 1."""
    # Rounding in a float32 mean, divided by a spread of zero, would pass for a signal.
    precise_B = returns_B.double()
    sizes_B = torch.bincount(groups_B)[groups_B]
    means_B = torch.bincount(groups_B, precise_B)[groups_B] / sizes_B
    advantages_B = precise_B - torch.where(sizes_B > 1, means_B, 0)
    if divide_by_std:
        squares_B = torch.bincount(groups_B, advantages_B.square())[groups_B]
        spreads_B = torch.where(sizes_B > 1, (squares_B / (sizes_B - 1)).sqrt(), 1)
        advantages_B = advantages_B / (spreads_B + 1e-6)
    return advantages_B.to(returns_B.dtype)


def has_signal(rewards_B: Tensor, groups_B: Tensor) -> Tensor:
    """For each group, whether its finite rewards differ. Equal ones teach GRPO nothing."""
    valid_B = rewards_B.isfinite()
    groups, rewards = groups_B[valid_B], rewards_B[valid_B]
    blank = rewards.new_zeros(int(groups_B.max()) + 1)
    highest = blank.scatter_reduce(0, groups, rewards, "amax", include_self=False)
    lowest = blank.scatter_reduce(0, groups, rewards, "amin", include_self=False)
    return highest > lowest


def explained_variance(values_N: Tensor, returns_N: Tensor) -> float | None:
    if len(returns_N) < 2:
        return None
    return float(1 - (returns_N - values_N).var() / (returns_N.var() + 1e-5))
