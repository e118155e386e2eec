"""REINFORCE++: returns, whitened over all the tokens of the batch."""

import torch

from trainer.algorithms.advantages.gae import gae
from trainer.algorithms.base import AdvantageInputs, Advantages
from trainer.algorithms.statistics import against_group, pool_lone, whiten


def estimate(inputs: AdvantageInputs) -> Advantages:
    """Each token's discounted reward to come, which is GAE's return without a critic."""
    rewards_BT, mask_BT = inputs.rewards_BT, inputs.mask_BT
    returns_BT = gae(rewards_BT, torch.zeros_like(rewards_BT), mask_BT, inputs.config.gamma, 1)[1]
    return Advantages(whiten(returns_BT, mask_BT))


def with_baseline(inputs: AdvantageInputs) -> Advantages:
    """Each response's return, less the mean of its group."""
    gaps_B = against_group(inputs.rewards_BT.sum(1), pool_lone(inputs.groups_B))[0].float()
    return Advantages(whiten(gaps_B[:, None].expand_as(inputs.rewards_BT), inputs.mask_BT))
