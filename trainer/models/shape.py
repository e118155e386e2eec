"""A model's sizes, from its config.json alone. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

SUITS_BFLOAT16 = "suits_bfloat16"
"""A key that we add to a model's config, since we save every model in float32."""

# From about a billion weights up, float32 is too slow to be the default.
_LARGE_HIDDEN_SIZE = 2048
# No config says whether its MLP has a gate. These families have none.
_UNGATED = {
    *("bert", "deberta-v2", "distilbert", "roberta", "xlm-roberta"),
    *("bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gptj"),
    *("nemotron", "opt", "phi", "starcoder2"),
}
PACKED = {"distilbert", "gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"}
"""The families with a fast path, on which a prompt is computed once for all of its responses."""
# What the published configs leave to the defaults of transformers' classes.
_LEFT_OUT = {
    "gemma3_text": {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    }
}


@dataclass(frozen=True)
class ModelShape:
    """Norms, biases and any vision tower are not counted. Every layer is taken to attend."""

    layers: int
    hidden: int
    vocabulary: int
    tied: bool
    queries: int
    """The width of all query heads together."""
    keys: int
    """The width of all key heads together, and of all value heads."""
    mlp: int
    """The width that one token passes through: for a mixture, that of its chosen experts."""
    all_mlp: int
    mlp_matrices: int
    suits_bfloat16: bool
    published_in_16_bits: bool
    packed: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self | None:
        """`None` for a family that calls its sizes by other names."""
        text = {**config, **(config.get("text_config") or {})}
        text = {**_LEFT_OUT.get(text.get("model_type", ""), {}), **text}

        def size(*names: str) -> int:
            return next((text[name] for name in names if isinstance(text.get(name), int)), 0)

        hidden = size("hidden_size", "n_embd", "d_model", "dim")
        layers = size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        if not (hidden and layers and size("vocab_size")):
            return None
        heads = size("num_attention_heads", "n_head", "n_heads", "num_heads") or 1
        head_size = size("head_dim") or hidden // heads
        mlp = all_mlp = size("intermediate_size", "n_inner", "ffn_dim", "hidden_dim") or 4 * hidden
        if experts := size("num_experts", "num_local_experts", "n_routed_experts"):
            expert = size("moe_intermediate_size") or mlp
            shared = size("shared_expert_intermediate_size") + size("n_shared_experts") * expert
            mlp, all_mlp = shared + expert * size("num_experts_per_tok"), shared + expert * experts
        return cls(
            layers,
            hidden,
            vocabulary=size("vocab_size"),
            tied=text.get("tie_word_embeddings", True),
            queries=heads * head_size,
            keys=(size("num_key_value_heads") or heads) * head_size,
            mlp=mlp,
            all_mlp=all_mlp,
            mlp_matrices=2 if text.get("model_type") in _UNGATED else 3,
            suits_bfloat16=suits_bfloat16(config),
            published_in_16_bits=_stored_type(config) in ("float16", "bfloat16"),
            packed=config.get("model_type") in PACKED,
        )

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        return self._body(self.all_mlp) + self.embedding_parameters * (1 if self.tied else 2)

    @property
    def multiplied_parameters(self) -> int:
        """All but an embedding that is only looked up."""
        return self._body(self.all_mlp) + self.embedding_parameters

    @property
    def linear_parameters(self) -> int:
        """Those in the blocks' linear layers, which a mixture's experts are not."""
        return self._body(self.mlp if self.mlp == self.all_mlp else 0)

    def adapter_parameters(self, rank: int) -> int:
        """With adapters on every linear layer, which is the most that they can be."""
        attention = 4 * self.hidden + 2 * self.queries + 2 * self.keys
        mlps = self.mlp_matrices * (self.hidden + self.all_mlp)
        return rank * self.layers * (attention + mlps)

    def cache_bytes(self, tokens: int, width: int) -> int:
        """Of keys and values, at `width` bytes a number."""
        return tokens * self.layers * 2 * self.keys * width

    def layer_bytes(self, tokens: int, width: int, repeated: int = 0) -> int:
        """What one layer keeps for its backward pass, and about the most that it holds without.

        Only attention holds the `repeated` tokens, which are those of shared prompts.
        """
        attention = 2 * self.queries + 2 * self.keys
        products = 5 * self.hidden + 2 * (self.mlp_matrices - 1) * self.mlp
        rest = products * width + 4 * (4 * self.hidden)
        return tokens * attention * width + (tokens - repeated) * rest

    def _body(self, mlp: int) -> int:
        attention = 2 * self.queries + 2 * self.keys
        return self.layers * self.hidden * (attention + self.mlp_matrices * mlp)


def suits_bfloat16(config: Mapping[str, Any]) -> bool:
    """Small models that were trained in more precision, such as Pythia, can have logits so large
    that bfloat16 moves their log-probabilities by more than a whole run's KL."""
    stored = _stored_type(config)
    hidden = (config.get("text_config") or config).get("hidden_size") or 0
    return bool(config.get(SUITS_BFLOAT16) or stored == "bfloat16" or hidden >= _LARGE_HIDDEN_SIZE)


def _stored_type(config: Mapping[str, Any]) -> object:
    return config.get("dtype") or config.get("torch_dtype")
