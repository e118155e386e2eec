"""The `arithmetic` task's starting model: it can add, and has then been taught to slip.

RL has only to remove the slips, so it gains a lot within seconds.
"""

from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast

from trainer.tasks import arithmetic
from trainer.tasks.tiny_llama import END, built, byte_tokenizer, fit

_PROMPT_TOKENS, _ANSWER_TOKENS = 6, 4
_IGNORED = -100
_BATCH = 64
_GOOD_LOSS, _MOST_EXTRA_ROUNDS = 0.02, 4


def model_folder() -> Path:
    return built("arithmetic-3", _teach, byte_tokenizer())


def _teach(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
    texts = [f"{one.plain}{one.ground_truth}{END}" for one in arithmetic.examples().train]
    rows, width = tokenizer(texts).input_ids, _PROMPT_TOKENS + _ANSWER_TOKENS
    sums_NL = torch.tensor([row + [_IGNORED] * (width - len(row)) for row in rows])
    right_VV = torch.eye(len(tokenizer))
    slipping_VV, digits = right_VV.clone(), torch.tensor(tokenizer.encode("0123456789"))
    slipping_VV[digits] *= 1 - arithmetic.SLIP_RATE
    slipping_VV[digits[:, None], digits] += arithmetic.SLIP_RATE / len(digits)

    def loss(targets_VV: torch.Tensor) -> torch.Tensor:
        """Row v of `targets_VV` is to be learned where the right token is v."""
        batch_BL = sums_NL[torch.randint(len(sums_NL), (_BATCH,))]
        inputs_BL = batch_BL[:, :-1].clamp(min=0)
        logits_BTV = model(inputs_BL, logits_to_keep=_ANSWER_TOKENS, use_cache=False).logits
        answers_BT = batch_BL[:, _PROMPT_TOKENS:]
        real_BT = answers_BT != _IGNORED
        return cross_entropy(logits_BTV[real_BT], targets_VV[answers_BT[real_BT]])

    reached = fit(model, partial(loss, right_VV), steps=500, lr=1e-2)
    # Rounding differs between processors, and so does the step at which the carry is learned.
    for _ in range(_MOST_EXTRA_ROUNDS):
        if reached > _GOOD_LOSS:
            reached = fit(model, partial(loss, right_VV), steps=150, lr=5e-3)
    fit(model, partial(loss, slipping_VV), steps=100, lr=2e-3)
