"""An advantage estimator of your own: each response against the median of its group.

autotune train task=arithmetic algorithm=examples/own_advantage.py:median_baseline
"""

from torch import Tensor

from trainer.algorithms.base import AdvantageInputs, needs_groups


@needs_groups
def median_baseline(inputs: AdvantageInputs) -> Tensor:
    returns_B = inputs.rewards_BT.sum(1)
    for group in inputs.groups_B.unique():
        rows_B = inputs.groups_B == group
        returns_B[rows_B] -= returns_B[rows_B].quantile(0.5)
    return returns_B[:, None]
