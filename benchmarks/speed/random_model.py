"""A model of Qwen2.5-0.5B's shape that needs no download."""

from collections.abc import Mapping
from pathlib import Path

import torch
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

QWEN_SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}


def save_random_model(
    folder: Path, shape: Mapping[str, int] = QWEN_SHAPE, family: str = "qwen2"
) -> None:
    """Its vocabulary is bytes and numbers, so each character of a prompt is one token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *map(str, range(10, shape["vocab_size"] - len(alphabet) + 9))]
    tokenizer = Qwen2Tokenizer({word: n for n, word in enumerate(words)}, merges=[])
    tokenizer.save_pretrained(folder)
    settings = {"tie_word_embeddings": True, "eos_token_id": tokenizer.eos_token_id, **shape}
    config = AutoConfig.for_model(family, **settings)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
