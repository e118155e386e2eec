"""Which device a model runs on, and in what precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from transformers import PretrainedConfig

from trainer.errors import InputError
from trainer.models.config import ModelConfig


@dataclass(frozen=True)
class DevicePlacement:
    """Trainable weights are always float32; `dtype` is that of the matrix products."""

    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)


CPU = DevicePlacement(torch.device("cpu"), torch.float32)

# From about a billion weights up, float32 is too slow to be the default.
_LARGE_HIDDEN_SIZE = 2048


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
            and _suits_half(model)
        )
    else:
        half = config.dtype == "bfloat16"
    return DevicePlacement(device, torch.bfloat16 if half else torch.float32)


def _suits_half(model: PretrainedConfig | None) -> bool:
    """Small models that were trained in more precision, such as Pythia, can have logits so large
    that bfloat16 moves their log-probabilities by more than a whole run's KL."""
    if model is None or model.dtype == torch.bfloat16:
        return True
    return bool(getattr(model.get_text_config(), "hidden_size", 0) >= _LARGE_HIDDEN_SIZE)
