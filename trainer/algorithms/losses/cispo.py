"""CISPO: REINFORCE, weighted by a clipped ratio, so that clipped tokens keep their gradient."""

from trainer.algorithms.base import LossInputs, TokenLosses


def policy_loss(inputs: LossInputs) -> TokenLosses:
    ratio, config = inputs.ratio.detach(), inputs.config
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return TokenLosses(-weight * inputs.advantages * inputs.logprobs, weight != ratio)
