"""What an advantage estimator and a policy loss are given, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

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
    """Tensors of one shape, with an entry for each token. Only `logprobs` has a gradient.

    A loss that `needs_responses`, as a user's does, gets responses × tokens: whole responses, but
    only a micro-batch of them. Any other gets a run of tokens.
    """

    logprobs: Tensor
    old_logprobs: Tensor
    reference_logprobs: Tensor
    advantages: Tensor
    mask: Tensor
    config: ActorConfig

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


class TokenLosses(NamedTuple):
    losses: Tensor
    """Not yet weighted or summed."""
    clipped: Tensor


Estimator = Callable[[AdvantageInputs], Advantages]
PolicyLoss = Callable[[LossInputs], TokenLosses]
FunctionT = TypeVar("FunctionT", bound=Callable[[AdvantageInputs], object])


def needs_groups(estimator: FunctionT) -> FunctionT:
    """Marks a user's estimator as one that compares the responses to one prompt."""
    vars(estimator)["needs_groups"] = True
    return estimator


def needs_critic(estimator: FunctionT) -> FunctionT:
    """Marks a user's estimator as one that reads a critic's values, and returns its targets too."""
    vars(estimator)["needs_critic"] = True
    return estimator
