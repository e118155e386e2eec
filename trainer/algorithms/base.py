"""What an advantage estimator and a policy loss are given, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from trainer.algorithms.config import ActorConfig, AdvantageConfig
from trainer.algorithms.kl import MAX_LOG_RATIO


@dataclass(frozen=True)
class AdvantageInputs:
    """All of a step's responses, however many workers share it."""

    rewards_BT: Tensor
    """The shaped reward on each response's last token, less any KL penalty on every token."""
    mask_BT: Tensor
    groups_B: Tensor
    """The number of each response's prompt."""
    values_BT: Tensor
    """The critic's; zero without one."""
    config: AdvantageConfig


class Advantages(NamedTuple):
    advantages_BT: Tensor
    returns_BT: Tensor | None = None
    """What the critic learns to predict, where there is one."""


@dataclass(frozen=True)
class LossInputs:
    """Tensors of one shape, with an entry for each token. Only `logprobs` has a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    config: ActorConfig

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


class TokenLosses(NamedTuple):
    losses: Tensor
    clipped: Tensor


Estimator = Callable[[AdvantageInputs], Advantages]
