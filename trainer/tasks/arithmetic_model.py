"""The `arithmetic` task's starting model: it can add, and has then been taught to slip.

RL has only to remove the slips, so it gains a lot within seconds.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from trainer.cache import UNWRITABLE, cache_folder
from trainer.errors import InputError
from trainer.models.loading import quiet
from trainer.progress import tracked
from trainer.tasks import arithmetic

_SEED = int(os.environ.get("AUTOTUNE_ARITHMETIC_SEED") or 0)
"""Another seed stands in for another processor, whose rounding also builds another model."""
_FOLDER = "arithmetic-3" + (f"-seed-{_SEED}" if _SEED else "")
"""Change the number with the recipe, or users keep the model of the old one."""
_END = "<|endoftext|>"
_PROMPT_TOKENS, _ANSWER_TOKENS = 6, 4
_IGNORED = -100
_BATCH = 64
_GOOD_LOSS, _MOST_EXTRA_ROUNDS = 0.02, 4
_SCALE = 3.0


def model_folder() -> Path:
    """Build the model on first use. Processes that race wait for the first one's."""
    cache = cache_folder()
    folder = cache / _FOLDER
    if folder.is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{_FOLDER}.lock"):
            if not folder.is_dir():
                partial = cache / f"{_FOLDER}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                _build(partial)
                partial.rename(folder)
    except OSError as error:
        problem = f"cannot keep the arithmetic model in {cache} ({error})"
        raise InputError(f"{problem}; {UNWRITABLE}") from None
    return folder


def _build(folder: Path) -> None:
    tokenizer, threads = _tokenizer(), torch.get_num_threads()
    # One thread, so that the weights do not depend on who happened to build them.
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(_SEED)
            model = _warm_started(tokenizer)
    finally:
        torch.set_num_threads(threads)
    with quiet():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer() -> PreTrainedTokenizerFast:
    """A token for each byte, so that the model can also be given other people's prompts."""
    vocabulary = {byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)


def _warm_started(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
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
    model = LlamaForCausalLM(config)
    sums_NL = _encode(
        tokenizer, [f"{e.plain}{e.ground_truth}" for e in arithmetic.examples().train]
    )
    right_VV = torch.eye(len(tokenizer))
    slipping_VV, digits = right_VV.clone(), torch.tensor(tokenizer.encode("0123456789"))
    slipping_VV[digits] *= 1 - arithmetic.SLIP_RATE
    slipping_VV[digits[:, None], digits] += arithmetic.SLIP_RATE / len(digits)
    loss = _fit(model, sums_NL, right_VV, steps=500, lr=1e-2)
    # Rounding differs between processors, and so does the step at which the carry is learned.
    for _ in range(_MOST_EXTRA_ROUNDS):
        if loss > _GOOD_LOSS:
            loss = _fit(model, sums_NL, right_VV, steps=150, lr=5e-3)
    _fit(model, sums_NL, slipping_VV, steps=100, lr=2e-3)
    _enlarge(model)
    return model


@torch.no_grad()
def _enlarge(model: LlamaForCausalLM) -> None:
    """Scale the matrices up and the norms down, which changes no output.

    Adam's steps are then smaller beside the weights, and its customary rate of 1e-3 suits them.
    """
    for name, weight in model.named_parameters():
        weight.mul_(1 / _SCALE if "norm" in name else _SCALE)


def _encode(tokenizer: PreTrainedTokenizerFast, texts: Sequence[str]) -> torch.Tensor:
    rows, width = (
        tokenizer([text + _END for text in texts]).input_ids,
        _PROMPT_TOKENS + _ANSWER_TOKENS,
    )
    return torch.tensor([row + [_IGNORED] * (width - len(row)) for row in rows])


def _fit(
    model: LlamaForCausalLM,
    tokens_NL: torch.Tensor,
    targets_VV: torch.Tensor,
    steps: int,
    lr: float,
) -> float:
    """Learn row v of `targets_VV` where the right token is v. Returns the final loss."""
    # Muon learns the carry in half the steps that Adam needs.
    matrices = {weight for weight in model.model.layers.parameters() if weight.ndim == 2}
    optimizers: tuple[torch.optim.Optimizer, ...] = (
        torch.optim.Muon([w for w in model.parameters() if w in matrices], momentum=0.9),
        torch.optim.AdamW([w for w in model.parameters() if w not in matrices], betas=(0.9, 0.98)),
    )
    losses = []
    for step in tracked(range(steps), "Building the arithmetic model, once", "steps", steps):
        batch_BL = tokens_NL[torch.randint(len(tokens_NL), (_BATCH,))]
        inputs_BL = batch_BL[:, :-1].clamp(min=0)
        logits_BTV = model(inputs_BL, logits_to_keep=_ANSWER_TOKENS, use_cache=False).logits
        answers_BT = batch_BL[:, _PROMPT_TOKENS:]
        real_BT = answers_BT != _IGNORED
        loss = cross_entropy(logits_BTV[real_BT], targets_VV[answers_BT[real_BT]])
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / 30, 2 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()
    return fmean(losses[-10:])
