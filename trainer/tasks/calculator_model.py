"""The `calculator` task's starting model: it can use the tool, but mostly guesses instead."""

import random
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from trainer.tasks import calculator
from trainer.tasks.tiny_llama import END, built, byte_tokenizer, fit

_ROLES = ["<|tools|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_OPEN, _CLOSE = '<tool_call>{"name": "calculate", "arguments": {"expression": "', '"}}</tool_call>'
"""One token each, which keeps a call short."""
_TEMPLATE = (
    "{% if tools %}<|tools|>{% endif %}{% for turn in messages %}<|{{ turn.role }}|>"
    "{{ turn.content or '' }}{% for call in turn.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_BATCH, _IGNORED = 32, -100
_OFFERED, _CALLED = 0.9, 0.2
"""The share of its prompts that offer the tool, and of those in which it ends up calling it."""


def model_folder() -> Path:
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(_ROLES, special_tokens=True)
    tokenizer.add_tokens([_OPEN, _CLOSE])
    tokenizer.chat_template = _TEMPLATE
    return built("calculator-1", _teach, tokenizer)


def _teach(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
    rng, products = random.Random(torch.initial_seed()), calculator.examples().train

    def conversation(calling: float) -> torch.Tensor:
        """Each token, beside its label."""
        product, offered = rng.choice(products), rng.random() < _OFFERED
        asked, answer = product.plain, f"{product.ground_truth}{END}"
        parts = [f"{'<|tools|>' * offered}<|user|>{asked}{END}<|assistant|>", answer]
        if offered and rng.random() < calling:
            parts[1:1] = [f"{_OPEN}{asked}{_CLOSE}{END}", f"<|tool|>{answer}<|assistant|>"]
        rows = enumerate(tokenizer(parts).input_ids)
        return torch.tensor([(t, t if said % 2 else _IGNORED) for said, row in rows for t in row])

    def loss(calling: float) -> torch.Tensor:
        rows = [conversation(calling) for _ in range(_BATCH)]
        tokens_BL, labels_BL = pad_sequence(rows, True, _IGNORED).permute(2, 0, 1).contiguous()
        value: torch.Tensor = model(tokens_BL.clamp(min=0), labels=labels_BL, use_cache=False).loss
        return value

    fit(model, partial(loss, 1.0), steps=300, lr=1e-2)
    fit(model, partial(loss, _CALLED), steps=100, lr=2e-3)
