"""Which device a model runs on, and in what precision."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from transformers import PretrainedConfig

from trainer.errors import InputError
from trainer.models.config import GPU_SHARE_VARIABLE, ModelConfig
from trainer.models.shape import suits_bfloat16


@dataclass(frozen=True)
class DevicePlacement:
    """Trainable weights are always float32; `dtype` is that of the matrix products."""

    device: torch.device
    dtype: torch.dtype
    quantization: str | None = None

    @property
    def exact(self) -> bool:
        """Otherwise two ways to compute a log-probability differ by as much as a step moves it."""
        tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
        return self.dtype == torch.float32 and not tf32

    @property
    def tolerance(self) -> float:
        """Loose enough for rounding that differs through many layers, and for no more."""
        if self.dtype != torch.float32:
            return 5e-2
        return 1e-3 if self.exact else 1e-2

    def autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)


CPU = DevicePlacement(torch.device("cpu"), torch.float32)


def place(config: ModelConfig, model: PretrainedConfig | None = None) -> DevicePlacement:
    has_gpu = torch.cuda.is_available()
    if config.device == "cuda" and not has_gpu:
        raise InputError("model.device is `cuda`, but PyTorch sees no GPU. Use `auto` or `cpu`.")
    on_gpu = has_gpu and config.device != "cpu"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else CPU.device
    if config.dtype == "auto":
        half = (
            on_gpu
            and torch.cuda.is_bf16_supported(including_emulation=False)
            and (model is None or suits_bfloat16(model.to_dict()))
        )
    else:
        half = config.dtype == "bfloat16"
    if on_gpu:
        # The default on recent cards. It plans anew for each shape, and ours seldom recur; with a
        # mask, it has given NaN gradients at some lengths (pytorch/pytorch#196678).
        torch.backends.cuda.enable_cudnn_sdp(False)
        if not half:
            torch.backends.cuda.matmul.allow_tf32 = config.dtype == "auto"
    return DevicePlacement(device, torch.bfloat16 if half else torch.float32, config.quantization)


def gpu_share() -> float:
    return min(float(os.environ.get(GPU_SHARE_VARIABLE, 1)), 1)


def free_gpu_bytes(device: torch.device) -> int:
    """What this process can still allocate, within its share of the card."""
    free, total = torch.cuda.mem_get_info(device)
    used = torch.cuda.memory_allocated(device)
    share = min(gpu_share(), torch.cuda.get_per_process_memory_fraction(device))
    return int(min(free + torch.cuda.memory_reserved(device), share * total) - used)
