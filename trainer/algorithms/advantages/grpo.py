"""GRPO: each response's return against those of the others to the same prompt."""

from trainer.algorithms.base import AdvantageInputs, Advantages
from trainer.algorithms.statistics import against_group, group_sums, pool_lone


def estimate(inputs: AdvantageInputs) -> Advantages:
    groups_B = pool_lone(inputs.groups_B)
    advantages_B, sizes_B = against_group(inputs.rewards_BT.sum(1), groups_B)
    if inputs.config.divide_by_std:
        variances_B = group_sums(advantages_B.square(), groups_B) / (sizes_B - 1).clamp(min=1)
        advantages_B = advantages_B / (variances_B.sqrt() + 1e-6)
    return Advantages(advantages_B.float()[:, None].expand_as(inputs.rewards_BT))
