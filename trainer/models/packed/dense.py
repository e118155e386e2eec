"""The linear layers of a Hugging Face model, with their LoRA adapters, as plain functions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.models.packed.matmul import Project, fixed_linear, half_linear, linear


@dataclass(frozen=True)
class _Adapter:
    down_RI: Tensor
    up_OR: Tensor
    scale: float

    def add_to(self, y_MO: Tensor, x_MI: Tensor) -> Tensor:
        low_MR = nn.functional.linear(x_MI.to(y_MO.dtype), self.down_RI.to(y_MO.dtype))
        return y_MO.addmm_(low_MR, self.up_OR.to(y_MO.dtype).t(), alpha=self.scale)


class _Layer:
    """Holds the module's own parameters, so it follows every change made to them in place."""

    def __init__(self, module: Any) -> None:
        base = getattr(module, "base_layer", module)
        self._base = base
        self.quantized = hasattr(base, "codes")
        self._transposed = isinstance(base, Conv1D)
        self.bias_O: Tensor | None = base.bias
        self.adapter = None
        if base is not module:
            (name,) = module.active_adapters
            down, up = module.lora_A[name], module.lora_B[name]
            self.adapter = _Adapter(down.weight, up.weight, module.scaling[name])

    @property
    def weight_OI(self) -> Tensor:
        weight: Tensor = self._base.weight
        return weight.t() if self._transposed else weight

    @property
    def learns(self) -> bool:
        """Apart from its adapter."""
        return any(weight.requires_grad for weight in self._base.parameters())

    def __call__(self, x_MI: Tensor) -> Tensor:
        y_MO = self._base(x_MI) if self.quantized else linear(x_MI, self.weight_OI, self.bias_O)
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

    @property
    def quantized(self) -> bool:
        """It then decodes as it is, since a copy would take the memory that was saved."""
        return self._layers[0].quantized

    def __call__(self, x_MI: Tensor) -> Tensor:
        if len(self._layers) == 1:
            return self._layers[0](x_MI)
        return torch.cat([layer(x_MI) for layer in self._layers], 1)

    def beside(self, other: "Dense") -> "Dense":
        both = Dense()
        both._layers = self._layers + other._layers
        return both

    def fixed(self, rows: int, dtype: torch.dtype) -> Project:
        """One product with the weights as they are now, for decoding `rows` rows."""
        if self.quantized:
            return self
        if dtype == torch.float32 and (frozen := self._frozen):
            down_RI, up_OR = self._adapters(dtype)
            if down_RI is None or up_OR is None:
                return frozen
            down_IR, up_RO = down_RI.t().contiguous(), up_OR.t().contiguous()
            return lambda x_MI: frozen(x_MI).addmm_(x_MI.mm(down_IR), up_RO)
        joined = self.joined(dtype)
        if joined.down_RI is not None:
            return joined.project
        return fixed_linear(joined.weight_OI, joined.bias_O, rows)

    def joined(self, dtype: torch.dtype) -> _Joined:
        layers = self._layers
        if dtype == torch.float32:
            return _Joined(_join([one.merged_OI() for one in layers], dtype), self._bias(dtype))
        # Merging in half precision would round a small update away.
        weight_OI = _join([one.weight_OI for one in layers], dtype)
        return _Joined(weight_OI, self._bias(dtype), *self._adapters(dtype))

    @cached_property
    def _frozen(self) -> Project | None:
        """The product without the adapters, laid out once, if nothing else here learns."""
        if any(layer.learns for layer in self._layers):
            return None
        weight_OI = _join([layer.weight_OI for layer in self._layers], torch.float32)
        return half_linear(weight_OI, self._bias(torch.float32))

    def _bias(self, dtype: torch.dtype) -> Tensor | None:
        biases = [layer.bias_O for layer in self._layers if layer.bias_O is not None]
        return _join(biases, dtype) if biases else None

    def _adapters(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | tuple[None, None]:
        downs = [layer.adapter.down_RI for layer in self._layers if layer.adapter]
        if not downs:
            return None, None
        ups = [
            one.adapter.up_OR * one.adapter.scale if one.adapter else one.weight_OI[:, :0]
            for one in self._layers
        ]
        return _join(downs, dtype), torch.block_diag(*(up.to(dtype) for up in ups))


def _join(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([one.to(dtype) for one in tensors]) if tensors[1:] else tensors[0].to(dtype)


class HeldWeights:
    """Layers laid out for decoding, at addresses that stay, as a CUDA graph needs them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._held: list[tuple[Dense, _Joined]] = []

    def hold(self, layer: Dense) -> Project:
        if layer.quantized:
            return layer
        self._held.append((layer, layer.joined(self._dtype)))
        return self._held[-1][1].project

    def refresh(self) -> None:
        """Catch up with the model's weights."""
        for layer, held in self._held:
            for old, new in zip(held, layer.joined(self._dtype), strict=True):
                if old is not None and new is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
