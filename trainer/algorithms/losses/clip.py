"""PPO's clipped losses, for the policy and for the critic."""

import torch
from torch import Tensor

from trainer.algorithms.base import LossInputs, TokenLosses


def policy_loss(inputs: LossInputs) -> TokenLosses:
    ratio, costs, config = inputs.ratio, -inputs.advantages, inputs.config
    free = costs * ratio
    clipped = costs * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    loss = torch.maximum(free, clipped)
    bounded = torch.minimum(loss, costs * config.dual_clip)
    return TokenLosses(torch.where(inputs.advantages < 0, bounded, loss), clipped > free)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
