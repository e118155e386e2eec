"""The linear layers of a Hugging Face model, with their LoRA adapters, as plain functions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.models.packed.matmul import Project, fixed_linear, linear


@dataclass(frozen=True)
class _Adapter:
    down_RI: Tensor
    up_OR: Tensor
    scale: float

    def add_to(self, y_MO: Tensor, x_MI: Tensor) -> Tensor:
        low_MR = nn.functional.linear(x_MI, self.down_RI.to(y_MO.dtype))
        return y_MO.addmm_(low_MR, self.up_OR.to(y_MO.dtype).t(), alpha=self.scale)


class _Layer:
    """Holds the module's own parameters, so it follows every change made to them in place."""

    def __init__(self, module: Any) -> None:
        base = getattr(module, "base_layer", module)
        self._weight: Tensor = base.weight
        self._transposed = isinstance(base, Conv1D)
        self.bias_O: Tensor | None = base.bias
        self.adapter = None
        if base is not module:
            (name,) = module.active_adapters
            down, up = module.lora_A[name], module.lora_B[name]
            self.adapter = _Adapter(down.weight, up.weight, module.scaling[name])

    @property
    def weight_OI(self) -> Tensor:
        return self._weight.t() if self._transposed else self._weight

    def __call__(self, x_MI: Tensor) -> Tensor:
        y_MO = linear(x_MI, self.weight_OI, self.bias_O)
        return self.adapter.add_to(y_MO, x_MI) if self.adapter else y_MO

    def merged_OI(self) -> Tensor:
        if not (adapter := self.adapter):
            return self.weight_OI
        return self.weight_OI.addmm(adapter.up_OR, adapter.down_RI, alpha=adapter.scale)


class Dense:
    """One linear layer, or several that read the same input, with their outputs side by side."""

    def __init__(self, *modules: nn.Module) -> None:
        self._layers = [_Layer(module) for module in modules]

    def __call__(self, x_MI: Tensor) -> Tensor:
        if len(self._layers) == 1:
            return self._layers[0](x_MI)
        return torch.cat([layer(x_MI) for layer in self._layers], 1)

    def fixed(self, rows: int, dtype: torch.dtype) -> Project:
        """One product with the weights as they are now, for decoding `rows` rows."""
        if dtype != torch.float32 and any(layer.adapter for layer in self._layers):
            # Merging in half precision would round a small update away.
            return self
        weights = [layer.merged_OI().to(dtype) for layer in self._layers]
        biases = [layer.bias_O.to(dtype) for layer in self._layers if layer.bias_O is not None]
        weight_OI = torch.cat(weights) if len(weights) > 1 else weights[0]
        return fixed_linear(weight_OI, torch.cat(biases) if biases else None, rows)
