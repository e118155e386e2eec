"""The architectures that the packed trunk reproduces, each described in its terms."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.models.packed.dense import Dense
from trainer.models.packed.matmul import Project
from trainer.models.packed.trunk import Heads, Rotary, TransformerBlock, Trunk
from trainer.models.shape import PACKED

_ACTIVATIONS: dict[str, Project] = {
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_fast": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "silu": functional.silu,
}
# The others change their frequencies with the length of the text, or scale the result.
_FIXED_ROPE = ("default", "linear", "llama3")
# What the families call each part of a block. A block has the parts that it has a name for.
_LINEARS = {
    "qkv": (
        *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.query_key_value", "attn.c_attn"),
    ),
    "out": ("self_attn.o_proj", "attention.out_lin", "attention.dense", "attn.c_proj"),
    "gate": ("mlp.gate_proj",),
    "up": ("mlp.up_proj", "ffn.lin1", "mlp.dense_h_to_4h", "mlp.c_fc"),
    "down": ("mlp.down_proj", "ffn.lin2", "mlp.dense_4h_to_h", "mlp.c_proj"),
}
_NORMS = {
    "attention_norm": ("input_layernorm", "sa_layer_norm", "ln_1"),
    "mlp_norm": ("post_attention_layernorm", "output_layer_norm", "ln_2"),
}


def describe(base: Any) -> Trunk | None:
    """The trunk of a base model (one without its head), unless it does anything unusual."""
    config = base.config
    rope = getattr(config, "rope_parameters", None) or {"rope_type": "default"}
    unusual = (
        _activation_name(config) not in _ACTIVATIONS
        or rope.get("rope_type") not in _FIXED_ROPE
        or getattr(config, "sliding_window", None)
        or getattr(config, "quantization_config", None)
        or getattr(config, "add_cross_attention", False)
        or getattr(config, "scale_attn_by_inverse_layer_idx", False)
        or not getattr(config, "scale_attn_weights", True)
    )
    return _trunk(base) if config.model_type in PACKED and not unusual else None


def _trunk(base: Any) -> Trunk:
    config, count = base.config, base.config.num_attention_heads
    keys = getattr(config, "num_key_value_heads", None) or count
    size = getattr(config, "head_dim", None) or config.hidden_size // count
    heads = Heads(count, keys, size, interleaved=config.model_type == "gpt_neox")

    def block(layer: Any) -> TransformerBlock:
        parts: dict[str, Any] = {k: _norm(*_parts(layer, *names)) for k, names in _NORMS.items()}
        parts |= {k: Dense(*found) for k, v in _LINEARS.items() if (found := _parts(layer, *v))}
        if norms := _parts(layer, "self_attn.q_norm", "self_attn.k_norm"):
            parts["head_norms"] = tuple(map(_norm, norms))
        return TransformerBlock(
            heads,
            activation=_ACTIVATIONS[_activation_name(config)],
            parallel=getattr(layer, "use_parallel_residual", False),
            norm_after=config.model_type == "distilbert",
            **parts,
        )

    words, tables = (
        base.get_input_embeddings(),
        _parts(base, "wpe", "embeddings.position_embeddings"),
    )
    first_norm = _norm(*_parts(base, "embeddings.LayerNorm"))

    def embed(tokens_M: Tensor, positions_M: Tensor) -> Tensor:
        return first_norm(sum((table(positions_M) for table in tables), words(tokens_M).float()))

    (layers,) = _parts(base, "layers", "h", "transformer.layer")
    final_norm = _norm(*_parts(base, "norm", "final_layer_norm", "ln_f"))
    rotary = None if tables else Rotary(heads, base.rotary_emb.inv_freq.float())
    return Trunk(embed, tuple(map(block, layers)), final_norm, rotary)


def _parts(module: nn.Module, *names: str) -> list[Any]:
    own = dict(module.named_modules())
    return [own[name] for name in names if name in own]


def _activation_name(config: Any) -> Any:
    keys = "hidden_act", "activation_function", "activation"
    return next((getattr(config, key) for key in keys if hasattr(config, key)), None)


def _norm(module: Any = None) -> Project:
    if module is None:
        return lambda x: x
    weight = module.weight
    if isinstance(module, nn.LayerNorm):
        bias, eps = module.bias, module.eps
        return lambda x: torch.layer_norm(x, weight.shape, weight.float(), bias.float(), eps)
    return lambda x: torch.rms_norm(x, weight.shape, weight.float(), module.variance_epsilon)
