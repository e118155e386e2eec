"""Estimators of KL from the log-probabilities of sampled tokens, as verl defines them."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainer.knobs import KLEstimator

MAX_LOG_RATIO = 20.0
HALF_PRECISION_KL = 1e-3
"""About the update KL that rounding alone gives in bfloat16, however small the step."""


def _k2(gap: Tensor) -> Tensor:
    return 0.5 * gap.square()


def _k3(gap: Tensor) -> Tensor:
    log_ratio = (-gap).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(-10, 10)


_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda gap: gap,
    "abs": torch.abs,
    "k2": _k2,
    "k3": _k3,
}


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: KLEstimator) -> Tensor:
    """One estimate for each token. A `+` form has its base's value and k2's unbiased gradient."""
    gap = logprobs - reference_logprobs
    value = _ESTIMATORS[estimator.removesuffix("+")](gap)
    if not estimator.endswith("+"):
        return value
    slope = _k2(gap)
    return slope - slope.detach() + value.detach()


def update_kl(old_logprobs: Tensor, new_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """k3 for each token, and at most 1 unless it fell though the step had nothing against it.

    A rare success rises by many nats, and an odd response falls as far, with no harm done.
    """
    log_ratio = new_logprobs - old_logprobs
    k3 = log_ratio.expm1() - log_ratio
    return torch.where((log_ratio < 0) & (advantages >= 0), k3, k3.clamp(max=1))


def steadiest_kl(logprobs_N: Tensor, reference_logprobs_N: Tensor) -> float:
    """The blend of k1 and k3 that varies least on these tokens: k3 when KL is small, else k1."""
    gap_N = (logprobs_N - reference_logprobs_N).double().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    noise_N = (-gap_N).expm1()  # k3 less k1, whose expectation is 0
    centred_N = noise_N - noise_N.mean()
    weight = -(gap_N * centred_N).sum() / centred_N.square().sum().clamp(min=1e-12)
    return float(gap_N.mean() + weight.clamp(0, 1) * noise_N.mean())
