"""RLOO: each response's return, less the mean of the others to the same prompt."""

from trainer.algorithms.base import AdvantageInputs, Advantages
from trainer.algorithms.statistics import against_group, pool_lone


def estimate(inputs: AdvantageInputs) -> Advantages:
    gaps_B, sizes_B = against_group(inputs.rewards_BT.sum(1), pool_lone(inputs.groups_B))
    advantages_B = gaps_B * sizes_B / (sizes_B - 1).clamp(min=1)
    return Advantages(advantages_B.float()[:, None].expand_as(inputs.rewards_BT))
