"""How many tokens a model was made to read, however it encodes their positions."""

from transformers import PretrainedConfig, PreTrainedTokenizerBase

_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
_UNLIMITED = 10**9
"""A tokenizer with no limit states a huge one."""


def context_tokens(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """`None` if neither says, as with BLOOM's ALiBi or a state-space model.

    Only learned positions fail past this length. The others run on, and write nonsense.
    """
    text = config.get_text_config()
    stated = next((n for name in _NAMES if isinstance(n := getattr(text, name, None), int)), 0)
    if stated <= 0:
        return tokenizer.model_max_length if tokenizer.model_max_length < _UNLIMITED else None
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
        # People add the scaling to a config, and leave its length as it was.
        original = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(original * (rope.get("factor") or 1)))
    return int(stated)
