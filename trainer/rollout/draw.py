"""From logits to a token, its log-probability and the entropy, in few passes over them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.models.packed.matmul import Project

_BLOCK_WORDS = 256
_LN2 = math.log(2)
_JUST_UNDER_ONE = 1 - 2.0**-22


@dataclass(frozen=True)
class Drawing:
    """How a token is chosen. The cuts change no log-probability or entropy that is reported."""

    temperature: float = 1.0
    greedy: bool = False
    top_p: float = 1.0
    top_k: int = 0

    @property
    def cuts(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


class Drawn(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor


Draw = Callable[[Tensor, Tensor, Drawing], Drawn]
"""A token for each hidden state, at its uniform number."""


def draw_from_states(
    logits: Project, max_rows: int, hidden_BH: Tensor, uniforms_B: Tensor, drawing: Drawing
) -> Drawn:
    """Holds the logits of at most `max_rows` rows at a time."""
    groups = -(-len(hidden_BH) // max_rows)
    if groups == 1:
        return draw(logits(hidden_BH), uniforms_B, drawing)
    pairs = zip(hidden_BH.chunk(groups), uniforms_B.chunk(groups), strict=True)
    parts = [draw(logits(hidden_bH), uniforms_b, drawing) for hidden_bH, uniforms_b in pairs]
    return Drawn(*map(torch.cat, zip(*parts, strict=True)))


def draw(logits_BV: Tensor, uniforms_B: Tensor, drawing: Drawing) -> Drawn:
    """The token at each quantile. Overwrites `logits_BV`.

    Logits that are not finite give some valid token, and NaN for its log-probability.
    """
    # In base 2, as `exp2` is the cheaper function.
    scale = 1 / (drawing.temperature * _LN2)
    shift_B1 = logits_BV.amax(1, keepdim=True) * -scale
    shifted_BV = torch.add(shift_B1, logits_BV, alpha=scale, out=logits_BV)
    weights_BV = shifted_BV.exp2()
    if drawing.greedy:
        tokens_B1, total_B1 = shifted_BV.argmax(1, keepdim=True), weights_BV.sum(1, keepdim=True)
    elif drawing.cuts:
        kept_BV = weights_BV * (weights_BV >= _least_kept(weights_BV, drawing))
        tokens_B1, _ = _quantile(kept_BV, uniforms_B[:, None])
        total_B1 = weights_BV.sum(1, keepdim=True)
    else:
        tokens_B1, total_B1 = _quantile(weights_BV, uniforms_B[:, None])
    log_total_B1 = total_B1.log()
    logprobs_B1 = shifted_BV.gather(1, tokens_B1) * _LN2 - log_total_B1
    moment_B1 = weights_BV.mul_(shifted_BV).sum(1, keepdim=True)
    entropy_B1 = log_total_B1.addcdiv_(moment_B1, total_B1, value=-_LN2)
    return Drawn(tokens_B1[:, 0], logprobs_B1[:, 0], entropy_B1[:, 0])


def _least_kept(weights_BV: Tensor, drawing: Drawing) -> Tensor:
    """The weight of each row's least likely word that `top_k`, and then `top_p`, leave in."""
    if drawing.top_k:
        rising_BK = weights_BV.topk(min(drawing.top_k, weights_BV.shape[1])).values.flip(1)
    elif weights_BV.is_cpu:  # NumPy's sort is vectorised, and PyTorch's is not.
        rising_BK = torch.from_numpy(np.sort(weights_BV.numpy()))
    else:
        rising_BK = weights_BV.sort().values
    running_BK = rising_BK.cumsum(1)
    return rising_BK.gather(1, _first_above(running_BK, (1 - drawing.top_p) * running_BK[:, -1:]))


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
