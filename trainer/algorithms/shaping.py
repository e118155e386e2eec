"""From raw rewards to the ones that are learned from."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Moments:
    """The running mean and variance of every reward so far."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def including(self, rewards_B: Tensor) -> "Moments":
        precise_B = rewards_B.double()
        count = self.count + len(precise_B)
        share = len(precise_B) / count
        shift = float(precise_B.mean()) - self.mean
        within = (1 - share) * self.variance + share * float(precise_B.var(correction=0))
        between = share * (1 - share) * shift * shift
        return Moments(count, self.mean + share * shift, within + between)

    def normalize(self, rewards_B: Tensor) -> Tensor:
        return (rewards_B - self.mean) / math.sqrt(self.variance + 1e-8)


def overlong_penalty(lengths_B: Tensor, limit: int, buffer: int, penalty: float) -> Tensor:
    """DAPO's penalty, which grows from 0 to `penalty` over the last `buffer` tokens."""
    return ((lengths_B - (limit - buffer)) / buffer).clamp(0, 1) * penalty


def on_last_token(rewards_B: Tensor, mask_BT: Tensor) -> Tensor:
    last_B1 = mask_BT.sum(1, keepdim=True) - 1
    return torch.zeros_like(mask_BT, dtype=rewards_B.dtype).scatter(1, last_B1, rewards_B[:, None])
