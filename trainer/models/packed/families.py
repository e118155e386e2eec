"""The architectures that the packed trunk reproduces, each described in its terms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.models.packed.dense import Dense
from trainer.models.packed.matmul import Project
from trainer.models.packed.trunk import Heads, Rotary, TransformerBlock, Trunk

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


def describe(base: Any) -> Trunk | None:
    """The trunk of a base model (one without its head), unless it does anything unusual."""
    config = base.config
    family = _FAMILIES.get(config.model_type)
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
    if family is None or unusual:
        return None
    return family(base, _ACTIVATIONS[_activation_name(config)])


def _gpt_neox(base: Any, activation: Project) -> Trunk:
    count = base.config.num_attention_heads
    heads = Heads(count, count, base.config.hidden_size // count, interleaved=True)
    blocks = tuple(
        TransformerBlock(
            heads,
            attention_norm=_layer_norm(layer.input_layernorm),
            qkv=Dense(layer.attention.query_key_value),
            out=Dense(layer.attention.dense),
            mlp_norm=_layer_norm(layer.post_attention_layernorm),
            up=Dense(layer.mlp.dense_h_to_4h),
            activation=activation,
            down=Dense(layer.mlp.dense_4h_to_h),
            parallel=layer.use_parallel_residual,
        )
        for layer in base.layers
    )
    rotary = Rotary(heads, base.rotary_emb.inv_freq.float())
    norm = _layer_norm(base.final_layer_norm)
    return Trunk(lambda tokens, _: base.embed_in(tokens), blocks, norm, rotary)


def _gpt2(base: Any, activation: Project) -> Trunk:
    count = base.config.n_head
    blocks = tuple(
        TransformerBlock(
            Heads(count, count, base.config.n_embd // count),
            attention_norm=_layer_norm(layer.ln_1),
            qkv=Dense(layer.attn.c_attn),
            out=Dense(layer.attn.c_proj),
            mlp_norm=_layer_norm(layer.ln_2),
            up=Dense(layer.mlp.c_fc),
            activation=activation,
            down=Dense(layer.mlp.c_proj),
        )
        for layer in base.h
    )

    def embed(tokens_M: Tensor, positions_M: Tensor) -> Tensor:
        embedded_MH: Tensor = base.wte(tokens_M).float() + base.wpe(positions_M)
        return embedded_MH

    return Trunk(embed, blocks, _layer_norm(base.ln_f))


def _llama(base: Any, activation: Project) -> Trunk:
    config = base.config
    size = base.layers[0].self_attn.head_dim
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, size)

    def block(layer: Any) -> TransformerBlock:
        attention = layer.self_attn
        normed = hasattr(attention, "q_norm")
        return TransformerBlock(
            heads,
            attention_norm=_rms_norm(layer.input_layernorm),
            qkv=Dense(attention.q_proj, attention.k_proj, attention.v_proj),
            out=Dense(attention.o_proj),
            mlp_norm=_rms_norm(layer.post_attention_layernorm),
            up=Dense(layer.mlp.up_proj),
            activation=activation,
            down=Dense(layer.mlp.down_proj),
            gate=Dense(layer.mlp.gate_proj),
            head_norms=(_rms_norm(attention.q_norm), _rms_norm(attention.k_norm))
            if normed
            else None,
        )

    rotary = Rotary(heads, base.rotary_emb.inv_freq.float())
    blocks = tuple(map(block, base.layers))
    return Trunk(lambda tokens, _: base.embed_tokens(tokens), blocks, _rms_norm(base.norm), rotary)


def _distilbert(base: Any, activation: Project) -> Trunk:
    count, tables = base.config.n_heads, base.embeddings
    blocks = tuple(
        TransformerBlock(
            Heads(count, count, base.config.dim // count),
            attention_norm=_layer_norm(layer.sa_layer_norm),
            qkv=Dense(layer.attention.q_lin, layer.attention.k_lin, layer.attention.v_lin),
            out=Dense(layer.attention.out_lin),
            mlp_norm=_layer_norm(layer.output_layer_norm),
            up=Dense(layer.ffn.lin1),
            activation=activation,
            down=Dense(layer.ffn.lin2),
            norm_after=True,
        )
        for layer in base.transformer.layer
    )
    norm = _layer_norm(tables.LayerNorm)

    def embed(tokens_M: Tensor, positions_M: Tensor) -> Tensor:
        words_MH = tables.word_embeddings(tokens_M).float()
        return norm(words_MH + tables.position_embeddings(positions_M))

    return Trunk(embed, blocks, lambda x_MH: x_MH)


def _activation_name(config: Any) -> Any:
    keys = "hidden_act", "activation_function", "activation"
    return next((getattr(config, key) for key in keys if hasattr(config, key)), None)


def _layer_norm(module: nn.LayerNorm) -> Project:
    shape, weight, bias, eps = module.normalized_shape, module.weight, module.bias, module.eps
    return lambda x: torch.layer_norm(x, shape, weight.float(), bias.float(), eps)


def _rms_norm(module: Any) -> Project:
    weight, eps = module.weight, module.variance_epsilon
    return lambda x: torch.rms_norm(x, weight.shape, weight.float(), eps)


_FAMILIES: dict[str, Callable[[Any, Project], Trunk]] = {
    "distilbert": _distilbert,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "llama": _llama,
    "mistral": _llama,
    "qwen2": _llama,
    "qwen3": _llama,
}
