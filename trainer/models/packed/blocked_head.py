"""The output layer on a CPU, in blocks of the vocabulary that stay in the core's cache.

A block holds v words × n tokens. That way round, the shift that keeps `exp` in range is the
product's bias, and costs nothing. The shift is the target's own logit, which makes the sum of
exponentials the reciprocal of the target's probability. Logits are in base 2, as `exp2` is the
cheaper function.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainer.models.packed.matmul import linear

_BLOCK_LOGITS = 1 << 18
_FORWARD_CHUNK_TOKENS = 512
# Far enough below float32's limit that a sum times a logit is still finite.
_MAX_SUM = 2.0**80
_LN2 = math.log(2)


@dataclass
class _Softmax:
    """Of one chunk, before it is normalised."""

    shift_n: Tensor
    sum_n: Tensor
    moment_n: Tensor
    """Sum of each exponential times its shifted logit, if entropy is wanted."""
    exps: list[Tensor] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)


class BlockedHead:
    def __init__(self, weight_VH: Tensor, temperature: float) -> None:
        self._weight_VH = weight_VH.detach()
        self._trainable = weight_VH.requires_grad
        self._temperature = temperature

    def logprobs(self, hidden_NH: Tensor, targets_N: Tensor) -> Tensor:
        size = _FORWARD_CHUNK_TOKENS
        chunks = zip(hidden_NH.split(size), targets_N.split(size), strict=True)
        return torch.cat([self._forward(*chunk, keep=False, entropy=False)[0] for chunk in chunks])

    @torch.no_grad()
    def loss(
        self,
        hidden_NH: Tensor,
        targets_N: Tensor,
        chunks: Sequence[slice],
        loss_fn: Callable[[slice, Tensor, Tensor | None], Tensor],
        with_entropy: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """The loss, and its gradients for the hidden states and, if they learn, the weights."""
        total, grad_NH = torch.zeros(()), torch.zeros_like(hidden_NH)
        grad_VH = torch.zeros_like(self._weight_VH) if self._trainable else None
        for chunk in chunks:
            hidden_nH, targets_n = hidden_NH[chunk], targets_N[chunk]
            logprobs_n, softmax = self._forward(
                hidden_nH, targets_n, keep=True, entropy=with_entropy
            )
            inputs = [logprobs_n.requires_grad_()]
            if with_entropy:
                entropy_n = softmax.sum_n.log() - _LN2 * softmax.moment_n / softmax.sum_n
                inputs.append(entropy_n.requires_grad_())
            with torch.enable_grad():
                loss = loss_fn(chunk, logprobs_n, inputs[1] if with_entropy else None)
            total += loss
            slopes = torch.autograd.grad(loss, inputs, materialize_grads=True)
            slopes = tuple(slope / self._temperature for slope in slopes)
            self._backward(hidden_nH, targets_n, softmax, slopes, grad_NH[chunk], grad_VH)
        return total, [grad_NH] if grad_VH is None else [grad_NH, grad_VH]

    def _forward(
        self, hidden_nH: Tensor, targets_n: Tensor, *, keep: bool, entropy: bool
    ) -> tuple[Tensor, _Softmax]:
        scaled_nH = hidden_nH / (self._temperature * _LN2)
        target_n = (scaled_nH * self._weight_VH.index_select(0, targets_n)).sum(1)
        # Stored with tokens adjacent, which is how the kernel reads it.
        scaled_nH = scaled_nH.t().contiguous().t()
        blocks = self._weight_VH.split(_block_words(len(targets_n)))
        softmax = _exponentiate(blocks, scaled_nH, target_n, keep, entropy)
        if softmax.sum_n.max() > _MAX_SUM:
            # A target of all but no probability. Pay a pass to find the largest logits.
            largest_n = torch.stack([linear(block, scaled_nH).amax(0) for block in blocks]).amax(0)
            softmax = _exponentiate(blocks, scaled_nH, largest_n, keep, entropy)
        logprobs_n = _LN2 * (target_n - softmax.shift_n) - softmax.sum_n.log()
        return logprobs_n.clamp_(max=0), softmax

    def _backward(
        self,
        hidden_nH: Tensor,
        targets_n: Tensor,
        softmax: _Softmax,
        slopes: Sequence[Tensor],
        grad_nH: Tensor,
        grad_VH: Tensor | None,
    ) -> None:
        """A logit's gradient is `slope` at the target, less `slope` times its probability."""
        slope_n = slopes[0]
        factor_n = -slope_n / softmax.sum_n
        if softmax.logits:
            # Entropy adds its slope times -probability × (logit - expected logit).
            per_logit_n = -_LN2 * slopes[1] / softmax.sum_n
            constant_n = factor_n - per_logit_n * softmax.moment_n / softmax.sum_n
            for exps_vn, logits_vn in zip(softmax.exps, softmax.logits, strict=True):
                exps_vn.mul_(torch.addcmul(constant_n, logits_vn, per_logit_n, out=logits_vn))
            factor_n = torch.ones_like(factor_n)
        # Each token's factor goes onto its hidden state, which spares a pass over the blocks.
        factored_Hn = (hidden_nH * factor_n[:, None]).t()
        words = _block_words(len(targets_n))
        starts = range(0, len(self._weight_VH), words)
        for start in reversed(starts):
            exps_vn, weight_vH = softmax.exps.pop(), self._weight_VH[start : start + words]
            grad_nH.add_(linear(exps_vn.t(), weight_vH.t(), calls=len(starts)))
            if grad_VH is not None:
                grad_VH[start : start + words].add_(linear(exps_vn, factored_Hn, calls=len(starts)))
        softmax.logits.clear()
        grad_nH.mul_(factor_n[:, None])
        grad_nH.addcmul_(self._weight_VH.index_select(0, targets_n), slope_n[:, None])
        if grad_VH is not None:
            grad_VH.index_add_(0, targets_n, hidden_nH * slope_n[:, None])


def _exponentiate(
    blocks: Sequence[Tensor], scaled_nH: Tensor, shift_n: Tensor, keep: bool, entropy: bool
) -> _Softmax:
    softmax = _Softmax(shift_n, torch.zeros_like(shift_n), torch.zeros_like(shift_n))
    bias_n = -shift_n
    for weight_vH in blocks:
        logits_vn = linear(weight_vH, scaled_nH, bias_n, calls=len(blocks))
        exps_vn = logits_vn.exp2() if entropy else logits_vn.exp2_()
        softmax.sum_n += exps_vn.sum(0)
        if entropy:
            softmax.moment_n += (exps_vn * logits_vn).sum(0)
            softmax.logits.append(logits_vn)
        if keep:
            softmax.exps.append(exps_vn)
    return softmax


def _block_words(tokens: int) -> int:
    return max(64, _BLOCK_LOGITS * torch.get_num_threads() // tokens // 64 * 64)
