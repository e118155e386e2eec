"""Settings under `model`."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from trainer.section import Section


class ModelConfig(Section):
    path: str | None = None
    """A Hugging Face model name or folder. `arithmetic` builds its own model."""
    lora_rank: NonNegativeInt = 0
    """Rank of the LoRA adapters; 0 trains every weight."""
    lora_alpha: PositiveFloat | None = None
    """LoRA scale; twice the rank if unset."""
    target_modules: str | tuple[str, ...] = "all-linear"
    """The layers that get adapters."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU where there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the matrix products: `auto` is float32 on a CPU. On a GPU it is bfloat16,
    except for small models that are not stored in it, which it would make inexact."""
    max_tokens: PositiveInt | None = None
    """Tokens in one micro-batch: 2048 on a CPU and 8192 on a GPU if unset. It bounds memory and
    does not change the result."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    fast_path: bool = True
    """Use the packed implementation where it is known to match the model's own."""
    compile: bool = False
    """Run the update through `torch.compile`."""
