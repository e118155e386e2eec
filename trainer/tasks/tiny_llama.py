"""Builds the starting model of a task that downloads nothing."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from trainer.cache import UNWRITABLE, cache_folder
from trainer.errors import InputError
from trainer.models.loading import quiet
from trainer.progress import tracked

END = "<|endoftext|>"
_SEED = int(os.environ.get("AUTOTUNE_ARITHMETIC_SEED") or 0)
"""Another seed stands in for another processor, whose rounding also builds another model."""
_SCALE = 3.0

Teach = Callable[[LlamaForCausalLM, PreTrainedTokenizerFast], None]


def built(name: str, teach: Teach, tokenizer: PreTrainedTokenizerFast) -> Path:
    """Build the model on first use. Processes that race wait for the first one's.

    Change the `name` with the recipe, or users keep the model of the old one.
    """
    cache, name = cache_folder(), name + (f"-seed-{_SEED}" if _SEED else "")
    folder = cache / name
    if folder.is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{name}.lock"):
            if not folder.is_dir():
                partial = cache / f"{name}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                _build(partial, teach, tokenizer)
                partial.rename(folder)
    except OSError as error:
        problem = f"cannot keep the task's model in {cache} ({error})"
        raise InputError(f"{problem}; {UNWRITABLE}") from None
    return folder


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """A token for each byte, so that the model can also be given other people's prompts."""
    vocabulary = {byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END)


def fit(model: LlamaForCausalLM, loss: Callable[[], torch.Tensor], steps: int, lr: float) -> float:
    """`loss` is that of a new batch at each call. Returns the final one."""
    # Muon learns the carry of a sum in half the steps that Adam needs.
    matrices = {weight for weight in model.model.layers.parameters() if weight.ndim == 2}
    optimizers: tuple[torch.optim.Optimizer, ...] = (
        torch.optim.Muon([w for w in model.parameters() if w in matrices], momentum=0.9),
        torch.optim.AdamW([w for w in model.parameters() if w not in matrices], betas=(0.9, 0.98)),
    )
    losses = []
    for step in tracked(range(steps), "Building the task's model, once", "steps", steps):
        (value := loss()).backward()
        losses.append(value.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / 30, 2 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()
    return fmean(losses[-10:])


def _build(folder: Path, teach: Teach, tokenizer: PreTrainedTokenizerFast) -> None:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=2048,
        # Short wavelengths, to tell apart neighbouring digits.
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        initializer_range=0.05,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    threads = torch.get_num_threads()
    # One thread, so that the weights do not depend on who happened to build them.
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(_SEED)
            teach(model := LlamaForCausalLM(config), tokenizer)
    finally:
        torch.set_num_threads(threads)
    _enlarge(model)
    with quiet():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def _enlarge(model: LlamaForCausalLM) -> None:
    """Scale the matrices up and the norms down, which changes no output.

    Adam's steps are then smaller beside the weights, and its customary rate of 1e-3 suits them.
    """
    for name, weight in model.named_parameters():
        weight.mul_(1 / _SCALE if "norm" in name else _SCALE)
