"""Correction for responses that another policy wrote: a rollout engine's, or stored ones."""

from torch import Tensor

from trainer.algorithms.kl import MAX_LOG_RATIO


def truncated_weights(logprobs: Tensor, behaviour_logprobs: Tensor, cap: float) -> Tensor:
    """One weight for each token. The cap trades a little bias for bounded variance."""
    log_ratio = (logprobs - behaviour_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.exp().clamp(max=cap)


def effective_share(weights_N: Tensor) -> float:
    """Kish's effective sample size, as a share of the tokens: 1 where all weigh the same."""
    return float(weights_N.mean().square() / weights_N.square().mean())


def weighted_mean(values_BT: Tensor, weights_BT: Tensor) -> float:
    return float((values_BT * weights_BT).sum() / weights_BT.sum())
