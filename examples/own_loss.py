"""A policy loss of your own: a smooth gate on the ratio in place of a clip, as in SAPO.

autotune train task=arithmetic algorithm=grpo actor.epochs=2 actor.loss=examples/own_loss.py:gated
"""

import torch
from torch import Tensor

from trainer.algorithms.base import LossInputs


def gated(inputs: LossInputs) -> Tensor:
    sharpness = torch.where(inputs.advantages > 0, 1.0, 1.05)
    gate = torch.sigmoid(sharpness * (inputs.ratio - 1)) * 4 / sharpness
    return -gate * inputs.advantages
