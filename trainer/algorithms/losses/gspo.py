"""GSPO: PPO's clipping, of one ratio for the whole response."""

import torch

from trainer.algorithms.base import LossInputs, TokenLosses

_MAX_LOG_RATIO = 10.0


def policy_loss(inputs: LossInputs) -> TokenLosses:
    logprobs_BT, mask_BT, config = inputs.logprobs, inputs.mask, inputs.config
    gaps_BT = (logprobs_BT.detach() - inputs.old_logprobs) * mask_BT
    mean_gap_B1 = gaps_BT.sum(1, keepdim=True) / mask_BT.sum(1, keepdim=True)
    # The value is the geometric mean of the response's ratios, and the gradient the token's own.
    ratio_BT = (logprobs_BT - logprobs_BT.detach() + mean_gap_B1).clamp(max=_MAX_LOG_RATIO).exp()
    free_BT = -inputs.advantages * ratio_BT
    clipped_BT = -inputs.advantages * ratio_BT.clamp(1 - config.clip_low, 1 + config.clip_high)
    return TokenLosses(torch.maximum(free_BT, clipped_BT), clipped_BT > free_BT)
