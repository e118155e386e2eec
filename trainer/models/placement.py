"""Which device a model runs on, and in what precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from trainer.errors import InputError
from trainer.models.config import ModelConfig


@dataclass(frozen=True)
class Placement:
    """Trainable weights are always float32; `dtype` is that of the matrix products."""

    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)


CPU = Placement(torch.device("cpu"), torch.float32)


def place(config: ModelConfig) -> Placement:
    has_gpu = torch.cuda.is_available()
    if config.device == "cuda" and not has_gpu:
        raise InputError("model.device is `cuda`, but PyTorch sees no GPU. Use `auto` or `cpu`.")
    on_gpu = has_gpu and config.device != "cpu"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else CPU.device
    if config.dtype == "auto":
        half = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        half = config.dtype == "bfloat16"
    return Placement(device, torch.bfloat16 if half else torch.float32)
