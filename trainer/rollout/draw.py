"""From logits to a token, its log-probability and the entropy, in few passes over them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK_WORDS = 256
_LN2 = math.log(2)
_JUST_UNDER_ONE = 1 - 2.0**-22


class Drawn(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor


def draw(logits_BV: Tensor, uniforms_B: Tensor | None, temperature: float) -> Drawn:
    """The token at each quantile, or the likeliest without them. Overwrites `logits_BV`.

    Logits that are not finite give some valid token, and NaN for its log-probability.
    """
    # In base 2, as `exp2` is the cheaper function.
    scale = 1 / (temperature * _LN2)
    shift_B1 = logits_BV.amax(1, keepdim=True) * -scale
    shifted_BV = torch.add(shift_B1, logits_BV, alpha=scale, out=logits_BV)
    weights_BV = shifted_BV.exp2()
    if uniforms_B is None:
        tokens_B1, total_B1 = shifted_BV.argmax(1, keepdim=True), weights_BV.sum(1, keepdim=True)
    else:
        tokens_B1, total_B1 = _quantile(weights_BV, uniforms_B[:, None])
    log_total_B1 = total_B1.log()
    logprobs_B1 = shifted_BV.gather(1, tokens_B1) * _LN2 - log_total_B1
    moment_B1 = weights_BV.mul_(shifted_BV).sum(1, keepdim=True)
    entropy_B1 = log_total_B1.addcdiv_(moment_B1, total_B1, value=-_LN2)
    return Drawn(tokens_B1[:, 0], logprobs_B1[:, 0], entropy_B1[:, 0])


def _quantile(weights_BV: Tensor, uniforms_B1: Tensor) -> tuple[Tensor, Tensor]:
    """A running sum cannot be vectorised, so find a block by its sum, then a word within it."""
    size = weights_BV.shape[1]
    if size <= 2 * _BLOCK_WORDS:
        running_BV = weights_BV.cumsum(1)
        total_B1 = running_BV[:, -1:]
        return _first_above(running_BV, uniforms_B1 * total_B1), total_B1
    whole = size - size % _BLOCK_WORDS
    sums = weights_BV[:, :whole].unflatten(1, (-1, _BLOCK_WORDS)).sum(2)
    running = torch.cat([sums, weights_BV[:, whole:].sum(1, keepdim=True)], 1).cumsum(1)
    total_B1 = running[:, -1:]
    target_B1 = uniforms_B1 * total_B1
    block_B1 = _first_above(running, target_B1)
    words = block_B1 * _BLOCK_WORDS + torch.arange(_BLOCK_WORDS, device=weights_BV.device)
    real, words = words < size, words.clamp(max=size - 1)
    inside = (weights_BV.gather(1, words) * real).cumsum(1)
    rest_B1 = target_B1 - pad(running, (1, 0)).gather(1, block_B1)
    return words.gather(1, _first_above(inside, rest_B1)), total_B1


def _first_above(running: Tensor, target_B1: Tensor) -> Tensor:
    """Rounding must not carry the target past the last entry that has any weight."""
    target_B1 = target_B1.minimum(running[:, -1:] * _JUST_UNDER_ONE)
    return (running[:, :-1] <= target_B1).sum(1, keepdim=True)
