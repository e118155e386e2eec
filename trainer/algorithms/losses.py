"""PPO's clipped losses, token by token, and the weights that sum them into one number."""

import torch
from torch import Tensor

from trainer.algorithms.config import ActorConfig, LossAggregation
from trainer.algorithms.kl import MAX_LOG_RATIO


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: ActorConfig
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether its ratio was clipped."""
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    costs = -advantages
    free = costs * ratio
    clipped = costs * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    loss = torch.maximum(free, clipped)
    bounded = torch.minimum(loss, costs * config.dual_clip)
    return torch.where(advantages < 0, bounded, loss), clipped > free


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def loss_weights(mask_BT: Tensor, mode: LossAggregation, max_response_tokens: int) -> Tensor:
    """The weight of each token in the loss of a mini-batch.

    Every aggregation is a weighted sum. With the weights fixed for the whole mini-batch, it can be
    cut into micro-batches, or shared between workers, without changing the gradient.
    """
    real_BT = mask_BT.float()
    responses = len(real_BT)
    match mode:
        case "token-mean":
            return real_BT / real_BT.sum()
        case "token-sum":
            return real_BT
        case "seq-mean-token-sum":
            return real_BT / responses
        case "seq-mean-token-mean":
            return real_BT / (responses * real_BT.sum(1, keepdim=True))
        case "seq-mean-token-sum-norm":
            return real_BT / (responses * max_response_tokens)
