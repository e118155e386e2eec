"""The linear layers of a Hugging Face model, with their LoRA adapters, as plain functions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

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


class _Joined(NamedTuple):
    """Several layers as one product, and their adapters, if they are not merged, as two more."""

    weight_OI: Tensor
    bias_O: Tensor | None
    down_RI: Tensor | None = None
    up_OR: Tensor | None = None

    def project(self, x_MI: Tensor) -> Tensor:
        x_MI = x_MI.to(self.weight_OI.dtype)
        y_MO = nn.functional.linear(x_MI, self.weight_OI, self.bias_O)
        if self.down_RI is None or self.up_OR is None:
            return y_MO
        return y_MO.addmm_(nn.functional.linear(x_MI, self.down_RI), self.up_OR.t())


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
        joined = self.joined(dtype)
        if joined.down_RI is not None:
            return joined.project
        return fixed_linear(joined.weight_OI, joined.bias_O, rows)

    def joined(self, dtype: torch.dtype) -> _Joined:
        def join(tensors: list[Tensor]) -> Tensor:
            return (
                torch.cat([t.to(dtype) for t in tensors]) if tensors[1:] else tensors[0].to(dtype)
            )

        layers = self._layers
        biases = [layer.bias_O for layer in layers if layer.bias_O is not None]
        bias_O = join(biases) if biases else None
        downs = [layer.adapter.down_RI for layer in layers if layer.adapter]
        if dtype == torch.float32 or not downs:
            return _Joined(join([layer.merged_OI() for layer in layers]), bias_O)
        # Merging in half precision would round a small update away.
        ups = [
            one.adapter.up_OR * one.adapter.scale if one.adapter else one.weight_OI[:, :0]
            for one in layers
        ]
        up_OR = torch.block_diag(*(up.to(dtype) for up in ups))
        return _Joined(join([layer.weight_OI for layer in layers]), bias_O, join(downs), up_OR)


class HeldWeights:
    """Layers laid out for decoding, at addresses that stay, as a CUDA graph needs them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._held: list[tuple[Dense, _Joined]] = []

    def hold(self, layer: Dense) -> Project:
        self._held.append((layer, layer.joined(self._dtype)))
        return self._held[-1][1].project

    def refresh(self) -> None:
        """Catch up with the model's weights."""
        for layer, held in self._held:
            for old, new in zip(held, layer.joined(self._dtype), strict=True):
                if old is not None and new is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
