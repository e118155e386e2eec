"""Tiny random models of each architecture, and the plainest way to compute with them."""

from copy import deepcopy

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from trainer.rollout.draw import Drawing
from trainer.rollout.request import Request
from trainer.sequences import Sampled, Sequences
from trainer.tasks.tiny_llama import byte_tokenizer

VOCABULARY = 600
EOS = 7
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 128,
    "eos_token_id": EOS,
    "bos_token_id": 1,
    "pad_token_id": None,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

FAST = {
    "neox": ("gpt_neox", {"intermediate_size": 48, "rotary_pct": 0.5}),
    "neox-sequential-tied": (
        "gpt_neox",
        {"intermediate_size": 48, "use_parallel_residual": False, "tie_word_embeddings": True},
    ),
    "gpt2-tied": ("gpt2", {}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu"}),
    "llama": ("llama", {**_LLAMA, "head_dim": 16, "rope_parameters": _LLAMA3_ROPE}),
    "llama-tied": ("llama", {**_LLAMA, "tie_word_embeddings": True, "pad_token_id": 2}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen2-tied": ("qwen2", {**_LLAMA, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 8}),
    "mistral": ("mistral", {**_LLAMA, "sliding_window": None}),
}
PLAIN = {
    "capped-logits": ("gemma2", {**_LLAMA, "head_dim": 8, "final_logit_softcapping": 2.0}),
    "scaled-logits": ("granite", {**_LLAMA, "logits_scaling": 3.0}),
    "sliding-window": ("mistral", {**_LLAMA, "sliding_window": 4}),
    "yarn": (
        "llama",
        {**_LLAMA, "rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0}},
    ),
    "layer-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16, "pad_token_id": 2}),
}
_NEWER = {**_LLAMA, "pad_token_id": 2}
NEWER = {
    "qwen3-moe": (
        "qwen3_moe",
        {**_NEWER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gemma3": ("gemma3_text", {**_NEWER, "head_dim": 8, "sliding_window": 4}),
    "smollm3": ("smollm3", {**_NEWER, "no_rope_layer_interval": 2}),
    "phi3": ("phi3", _NEWER),
    "olmo2": ("olmo2", _NEWER),
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2, 4, 8]}
_HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
OTHERS = {
    "phi3-longrope": (
        "phi3",
        {**_NEWER, "rope_parameters": _LONGROPE, "original_max_position_embeddings": 12},
    ),
    "mixtral": ("mixtral", {**_NEWER, "num_local_experts": 4}),
    "qwen2-moe": ("qwen2_moe", {**_NEWER, **_EXPERTS, "shared_expert_intermediate_size": 16}),
    "qwen3.5-text": ("qwen3_5_text", _NEWER | _HYBRID),
    "falcon": ("falcon", {}),
    "bloom": ("bloom", {}),
}
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
_QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VIT |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 4}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
MULTIMODAL = {
    "gemma3-vision": ("gemma3", {**_NEWER, "head_dim": 8, "sliding_window": 4}),
    "mistral3": ("mistral3", {**_NEWER, "model_type": "mistral", "sliding_window": None}),
    "qwen3-vl": ("qwen3_vl", {**_NEWER, "head_dim": 8, "rope_parameters": _MROPE}),
    "qwen3.5": ("qwen3_5", _NEWER | _HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe", _NEWER | _HYBRID | _EXPERTS),
}
RECURRENT = {"rwkv": ("rwkv", {}), "mamba": ("mamba", {})}
ENCODERS = {
    "distilbert": ("distilbert", {"hidden_dim": 48, "pad_token_id": 0}),
    "bert": ("bert", {"intermediate_size": 48, "pad_token_id": 0}),
}


def save_model(folder, name, *, classifier=False, **settings):
    """Every weight is random, so that a forgotten bias or norm shows."""
    model_type, own = (FAST | PLAIN | NEWER | OTHERS | MULTIMODAL | RECURRENT | ENCODERS)[name]
    sizes = deepcopy(_SIZES | own | settings)
    loader = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    if name in MULTIMODAL:
        vision = _QWEN_VIT if model_type.startswith("qwen") else _VIT
        sizes = {"text_config": sizes, "vision_config": dict(vision)}
        loader = AutoModelForImageTextToText
    config = AutoConfig.for_model(model_type, **sizes)
    torch.manual_seed(0)
    model = loader.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.15 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return str(folder)


def base_at(folder, name, **settings):
    """With a tokenizer, so that a whole run can start from it."""
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(save_model(folder, name, vocab_size=len(tokenizer), **settings))
    return folder


def disturb(weights):
    """Move a policy off its reference, and its LoRA adapters off zero."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in weights:
            weight.add_(0.05 * torch.randn(weight.shape, generator=generator).to(weight.device))


def random_sequences(groups, seed=0):
    """`groups` lists (prompt length, [response lengths]). Padding holds arbitrary tokens."""
    generator = torch.Generator().manual_seed(seed)
    prompts, lengths = [], []
    for prompt_length, response_lengths in groups:
        prompt = torch.randint(VOCABULARY, (prompt_length,), generator=generator)
        prompts += [tuple(prompt.tolist())] * len(response_lengths)
        lengths += response_lengths
    responses = torch.randint(VOCABULARY, (len(lengths), max(lengths) + 1), generator=generator)
    mask = torch.arange(responses.shape[1]) < torch.tensor(lengths)[:, None]
    return Sequences(tuple(prompts), responses, mask)


def sample_from(policy, prompts, uniforms_BT, strings=None, **drawing):
    """The policy's turns as tables on its device, to compare with a forward pass."""
    turns = policy.sample(Request(prompts, uniforms_BT, Drawing(**drawing), strings))

    def table(rows, fill):
        padded = [[*row, *[fill] * (uniforms_BT.shape[1] - len(row))] for row in rows]
        return torch.tensor(padded).to(policy.device)

    tokens_BT = table((turn.tokens for turn in turns), -1)
    return Sampled(
        Sequences(tuple(prompts), tokens_BT.clamp(min=0), tokens_BT >= 0),
        table((turn.logprobs for turn in turns), 0.0),
        table((turn.entropy for turn in turns), 0.0),
        torch.tensor([turn.ended for turn in turns]).to(policy.device),
    )


def rows_of(sequences):
    for prompt, response, mask in zip(
        sequences.prompts, sequences.responses_BT, sequences.mask_BT, strict=True
    ):
        yield list(prompt), response[mask].tolist()


def own_distributions(model, sequences, temperature):
    """Log-probabilities of every word at each response position: a row at a time, no cache."""
    logits = [
        model(torch.tensor([prompt + response[:-1]], device=model.device)).logits[
            0, len(prompt) - 1 :
        ]
        for prompt, response in rows_of(sequences)
    ]
    return (torch.cat(logits).float() / temperature).log_softmax(1)


def own_measures(model, sequences, temperature):
    """Each response token's log-probability, and the entropy there."""
    every = own_distributions(model, sequences, temperature)
    targets = sequences.responses_BT[sequences.mask_BT]
    return every.gather(1, targets[:, None])[:, 0], -(every.exp() * every).sum(1)


def gradients(loss, weights):
    return torch.autograd.grad(loss, list(weights.values()))


def assert_same_gradients(names, ours, theirs, tolerance=1e-4):
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 1e-2 * max(float(grad.norm()) for grad in theirs)
    for name, one, other in zip(names, ours, theirs, strict=True):
        assert (one - other).norm() <= tolerance * (other.norm() + floor), name
