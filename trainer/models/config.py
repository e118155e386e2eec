"""Settings under `model`."""

from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from trainer.section import Inert, Is, Section

GPU_SHARE_VARIABLE = "AUTOTUNE_GPU_SHARE"
"""Holds a process's share of its GPU, where trials divide one. Ray only counts the shares."""
MICRO_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
"""A CPU gains nothing from more than this, and a GPU needs them."""
CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}
"""Each chunk reads all of the output layer's weights, so it needs enough rows to pay for that."""
NF4_BLOCK = 64
"""The weights that share one float32 scale, as in bitsandbytes' own layers."""

_NO_LORA = Inert(lambda run: run.model.lora_rank == 0, "model.lora_rank is 0")
_NO_ADAPTER = Inert(lambda run: run.model.adapter is None, "model.adapter is not set")
_SPEED_ONLY = Inert(
    lambda run: True, "it changes speed and memory, but not the score", only_here=True
)


class ModelConfig(Section):
    path: Annotated[str | None, Is.BASIC, Is.PATH] = None
    """A Hugging Face model name or folder. `arithmetic` builds its own model."""
    revision: str | None = None
    """The branch, tag or commit of a model on the hub; `main` if unset."""
    adapter: Annotated[str | None, Is.PATH] = None
    """A LoRA adapter to go on training, as a folder or a hub name. It keeps its rank and layers."""
    reference: Annotated[Literal["start", "base"], _NO_ADAPTER] = "start"
    """With `adapter`, what KL is measured against: `start` is the model with the adapter as it was
    loaded, and `base` the model without it, as in verl."""
    lora_rank: Annotated[NonNegativeInt, Is.BASIC] = 0
    """Rank of the LoRA adapters; 0 trains every weight, unless `adapter` is set."""
    lora_alpha: Annotated[PositiveFloat | None, _NO_LORA] = None
    """LoRA scale; twice the rank if unset."""
    target_modules: Annotated[str | tuple[str, ...], _NO_LORA] = "all-linear"
    """The layers that get adapters."""
    quantization: Literal["nf4", "int8"] | None = None
    """Under LoRA, keep the frozen linear layers of the policy and the critic in 4 or 8 bits."""
    device: Annotated[Literal["auto", "cpu", "cuda"], Is.FREE_ON_RESUME] = "auto"
    """`auto` takes a GPU where there is one."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Is.NOT_EXPORTED] = "auto"
    """Precision of the matrix products: `auto` is float32 on a CPU. On a GPU it is bfloat16,
    except for small models that are not stored in it: it would make them inexact, so TF32."""
    max_tokens: Annotated[PositiveInt | None, Is.BASIC, Is.FREE_ON_RESUME, _SPEED_ONLY] = None
    """Tokens in one micro-batch: 2048 on a CPU and 8192 on a GPU if unset. It bounds memory and
    does not change the result."""
    gradient_checkpointing: Annotated[bool, Is.BASIC, Is.FREE_ON_RESUME, _SPEED_ONLY] = False
    """Recompute activations in the backward pass, to save memory."""
    fast_path: Annotated[bool, _SPEED_ONLY, Is.NOT_EXPORTED] = True
    """Use the packed implementation where it is known to match the model's own."""
    compile: Annotated[bool, Is.FREE_ON_RESUME, _SPEED_ONLY] = False
    """Run the update through `torch.compile`."""

    @property
    def source(self) -> str | None:
        """`path`, with its revision."""
        return f"{self.path}@{self.revision}" if self.path and self.revision else self.path
