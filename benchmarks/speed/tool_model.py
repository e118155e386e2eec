"""`pythia-14m` under Qwen2.5's chat template, taught to call a tool twice and then to answer."""

import random
import re
from importlib.resources import files
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.reward import multiply

_STEPS, _BATCH, _CALLS, _LR = 100, 2, 2, 1e-3
_START, _END = "<|im_start|>", "<|im_end|>"


def save_tool_model(base: str, prompts: tuple[str, ...], folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": _END, "extra_special_tokens": [_START]})
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text()
    model, rng = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), random.Random(0)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(_STEPS):
        for _ in range(_BATCH):
            text = tokenizer.apply_chat_template(
                _conversation(rng.choice(prompts), rng), [multiply], tokenize=False
            )
            turns = re.split(
                f"(?<={re.escape(_START)}assistant\n)(.*?{re.escape(_END)})", text, flags=re.DOTALL
            )
            parts = tokenizer(turns).input_ids
            tokens_L = torch.tensor([token for part in parts for token in part])
            own_L = torch.tensor([at % 2 == 1 for at, part in enumerate(parts) for _ in part])
            hidden_LH = model.base_model(tokens_L[None]).last_hidden_state[0]
            logits = model.get_output_embeddings()(hidden_LH[:-1][own_L[1:]])
            cross_entropy(logits, tokens_L[own_L]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = _LR * min((step + 1) / 10, 1 - step / _STEPS)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _conversation(prompt: str, rng: random.Random) -> list[dict]:
    messages: list[dict] = [{"role": "user", "content": prompt}]
    for _ in range(_CALLS):
        factors = {name: rng.randrange(10, 100) for name in "ab"}
        call = {"type": "function", "function": {"name": "multiply", "arguments": factors}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": str(multiply(**factors))})
    return [*messages, {"role": "assistant", "content": f"It is {rng.randrange(10**6)}."}]
