"""PPO's generalized advantage estimation, from a critic's values."""

import torch
from torch import Tensor

from trainer.algorithms.base import AdvantageInputs, Advantages
from trainer.algorithms.statistics import whiten


def estimate(inputs: AdvantageInputs) -> Advantages:
    gamma, lam, mask_BT = inputs.config.gamma, inputs.config.lam, inputs.mask_BT
    advantages_BT, returns_BT = gae(inputs.rewards_BT, inputs.values_BT, mask_BT, gamma, lam)
    return Advantages(whiten(advantages_BT, mask_BT), returns_BT)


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
