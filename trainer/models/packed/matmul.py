"""Matrix products, each by the library that is fastest for its size.

On x86, oneDNN beats PyTorch's default BLAS on large float32 products, and by more on AMD. It
costs tens of microseconds a call and generates code for each new shape, so small products
stay with the default. Where oneDNN is absent, everything does.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Project = Callable[[Tensor], Tensor]

# Over all calls with one shape. Fewer would not win back the millisecond that its code takes.
_MIN_MULTIPLICATIONS = 1 << 27
_MIN_PACKED_WEIGHTS = 1 << 16
# What float16 rounds off the few bfloat16 weights that are too small for it.
_HALF_ROUNDING = 2.0**-25
# Checking a whole output layer at once would take more than twice its memory.
_CHECKED_ROWS = 1024


def linear(x_MI: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None, calls: int = 8) -> Tensor:
    """`torch.nn.functional.linear` for matrices. About `calls` in a step have this shape."""
    if calls * x_MI.shape[0] * weight_OI.numel() < _MIN_MULTIPLICATIONS or not _suits_onednn(
        weight_OI
    ):
        return functional.linear(x_MI, weight_OI, bias_O)
    if not torch.is_grad_enabled():
        return _onednn(x_MI, weight_OI, bias_O)
    product_MO: Tensor = _Linear.apply(x_MI, weight_OI, bias_O)  # type: ignore[no-untyped-call]
    return product_MO


def fixed_linear(weight_OI: Tensor, bias_O: Tensor | None, rows: int) -> Project:
    """For many products of about `rows` rows, without gradients, by weights that do not change.

    With few rows the time goes to reading the weights, so they are laid out for that once.
    """
    if weight_OI.numel() < _MIN_PACKED_WEIGHTS or not _suits_onednn(weight_OI):
        return lambda x_MI: functional.linear(x_MI, weight_OI, bias_O)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight_OI.detach().contiguous(), rows)
    return lambda x_MI: _onednn(x_MI, packed, bias_O)


def half_linear(weight_OI: Tensor, bias_O: Tensor | None) -> Project | None:
    """As `fixed_linear`, reading half the bytes. None unless float16 holds these very weights.

    It does for a model that was published in 16 bits. Inputs and sums stay float32. Laying the
    weights out takes as long as some thirty products, so it is for those that never change.
    """
    if weight_OI.numel() < _MIN_PACKED_WEIGHTS or not _suits_onednn(weight_OI) or not _has_fbgemm():
        return None
    blocks = weight_OI.split(_CHECKED_ROWS)
    if not all((block.half() - block).abs_().max() <= _HALF_ROUNDING for block in blocks):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight_OI.contiguous(), bias_O)
    product = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x_MI: product(x_MI, packed)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_MI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
        ctx.save_for_backward(x_MI if ctx.needs_input_grad[1] else None, weight_OI)
        return _onednn(x_MI, weight_OI, bias_O)

    @staticmethod
    def backward(ctx: Any, grad_MO: Tensor) -> tuple[Tensor | None, ...]:
        x_MI, weight_OI = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad_OI = None
        if for_weight:
            # The gradient takes its weight's layout.
            by_rows, grad_OM, x_IM = weight_OI.is_contiguous(), grad_MO.t(), x_MI.t()
            grad_OI = _onednn(grad_OM, x_IM, None) if by_rows else _onednn(x_IM, grad_OM, None).t()
        grad_MI = _onednn(grad_MO, weight_OI.t(), None) if for_x else None
        return grad_MI, grad_OI, grad_MO.sum(0) if for_bias else None


def _onednn(x_MI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
    product_MO: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x_MI, weight_OI, bias_O, "none", [], ""
    )
    return product_MO


def _suits_onednn(weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and weight.is_cpu
        and weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and _has_onednn()
    )


@cache
def _has_onednn() -> bool:
    """Its operators are private to PyTorch, and may go."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    names = "_linear_pointwise", "_reorder_linear_weight"
    return on_x86 and all(hasattr(torch.ops.mkldnn, name) for name in names)


def _has_fbgemm() -> bool:
    engine = torch.backends.quantized.engine
    return engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_prepack_fp16")
