"""Frozen linear layers in bitsandbytes' 4 or 8 bits.

Only the weights are rounded. bitsandbytes' own layers also round their input in 8 bits, by what
else is in the batch, and on some CPUs lay their weights out anew. Log-probabilities would then
differ from one pass to the next, and no merged model could equal the policy.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from bitsandbytes import functional as bnb
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from trainer.models.config import NF4_BLOCK
from trainer.models.placement import DevicePlacement


class QuantizedLinear(nn.Linear):
    """`weight` is worked out for whoever asks, and never kept."""

    def __init__(self, layer: Any, placement: DevicePlacement) -> None:
        nn.Module.__init__(self)
        # From bfloat16, so that the result is the same whatever precision the model was read in.
        weight_OI = _matrix(layer).to(placement.device, torch.bfloat16).contiguous()
        if placement.quantization == "nf4":
            codes, state = bnb.quantize_4bit(weight_OI, blocksize=NF4_BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            codes, scales, _ = bnb.int8_vectorwise_quant(weight_OI.half())
        self.codes, self.scales = (nn.Parameter(one, False) for one in (codes, scales))
        self.out_features, self.in_features = weight_OI.shape
        self.bias, self._placement = layer.bias, placement

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if self._placement.quantization == "nf4":
            shape = self.out_features, self.in_features
            state = bnb.QuantState(self.scales, shape, None, NF4_BLOCK, "nf4", torch.bfloat16)
            weight_OI: Tensor = bnb.dequantize_4bit(self.codes, state)
        else:
            weight_OI = bnb.int8_vectorwise_dequant(self.codes, self.scales)
        return weight_OI.to(self._placement.dtype)

    def forward(self, x: Tensor) -> Tensor:
        product, x = super().forward, x.to(self._placement.dtype)
        if not x.requires_grad:
            return product(x)
        # Autograd would keep every layer's whole weight until the backward pass.
        return torch.as_tensor(
            checkpoint(product, x, use_reentrant=False, preserve_rng_state=False)
        )


def quantize(model: Any, placement: DevicePlacement) -> None:
    """A layer at a time, so that the device never holds the model whole."""
    for name in list(_names(model)):
        model.set_submodule(name, QuantizedLinear(model.get_submodule(name), placement))


def round_weights(model: Any, placement: DevicePlacement) -> None:
    """Leaves an ordinary model, which computes what the quantized one does."""
    for layer in map(model.get_submodule, _names(model)):
        _matrix(layer).copy_(QuantizedLinear(layer, placement).weight)


def _names(model: Any) -> Iterator[str]:
    """The linear layers in the blocks of the text model."""
    text = set(model.get_decoder().modules())
    for name, layer in model.named_modules():
        if type(layer) in (nn.Linear, Conv1D) and layer in text and re.search(r"\.\d+\.", name):
            yield name


def _matrix(layer: Any) -> Tensor:
    weight: Tensor = layer.weight.detach()
    return weight.t() if isinstance(layer, Conv1D) else weight
