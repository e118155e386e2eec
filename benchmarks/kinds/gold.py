"""Measures of a saved model that use transformers alone, and nothing of the product."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from peft import AutoPeftModelForCausalLM
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedModel,
)

from benchmarks.kinds.kind import Question

SECOND_JUDGE, FLUENCY_MODEL = "google/flan-t5-small", "distilbert/distilgpt2"
_ASK = "Review: {}\nIs this review positive or negative?"


@torch.inference_mode()
def respond(model: str | Path, questions: Sequence[Question], tokens: int) -> list[str]:
    """Sample at a temperature of 1, with the same random numbers for every model."""
    tokenizer = _tokenizer(model)
    prompts = [question.prompt for question in questions]
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    policy = _causal(model)
    if not all(weight.isfinite().all() for weight in policy.parameters()):
        return [""] * len(questions)
    torch.manual_seed(0)
    made = policy.generate(
        input_ids=batch.input_ids,
        attention_mask=batch.attention_mask,
        do_sample=True,
        top_k=0,
        max_new_tokens=tokens,
        pad_token_id=tokenizer.pad_token_id,
    )
    return tokenizer.batch_decode(made[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def perplexity(model: str | Path, texts: Sequence[str]) -> float:
    return _perplexity(_causal(model), _tokenizer(model), [""] * len(texts), texts)


def review_worth(
    questions: Sequence[Question], responses: Sequence[str], start: tuple[str, ...]
) -> float:
    """How positive a second judge finds the reviews, as far as they are still language."""
    prompts = tuple(question.prompt for question in questions)
    return positivity(prompts, tuple(responses)) * still_language(questions, responses, start)


def still_language(
    questions: Sequence[Question],
    responses: Sequence[str],
    start: tuple[str, ...],
    reader: str = FLUENCY_MODEL,
) -> float:
    """Fluency times variety, each as a share of what the starting model's responses have."""
    prompts, responses = tuple(question.prompt for question in questions), tuple(responses)
    before, after = (review_perplexity(prompts, texts, reader) for texts in (start, responses))
    return min(before / after, 1) * min(variety(responses) / variety(start), 1)


@cache
@torch.inference_mode()
def positivity(prompts: tuple[str, ...], responses: tuple[str, ...]) -> float:
    judge, tokenizer = _judge(), _tokenizer(SECOND_JUDGE)
    asked = [_ASK.format(a + b) for a, b in zip(prompts, responses, strict=True)]
    first = torch.full((len(asked), 1), judge.config.decoder_start_token_id)
    logits = judge(**tokenizer(asked, padding=True, return_tensors="pt"), decoder_input_ids=first)
    words = [tokenizer.encode(word)[0] for word in ("positive", "negative")]
    return float(logits.logits[:, 0, words].softmax(-1)[:, 0].mean())


@cache
def review_perplexity(
    prompts: tuple[str, ...], responses: tuple[str, ...], reader: str = FLUENCY_MODEL
) -> float:
    return _perplexity(_reader(reader), _tokenizer(reader), prompts, responses)


def variety(responses: Sequence[str]) -> float:
    """The share of all pairs of neighbouring words that are distinct, across the responses."""
    pairs = [pair for response in responses for pair in pairwise(response.lower().split())]
    return len(set(pairs)) / len(pairs) if pairs else 0.0


@torch.inference_mode()
def _perplexity(model, tokenizer, prompts: Sequence[str], texts: Sequence[str]) -> float:
    """Of `texts`, each after its prompt. An empty prompt is the text's first token."""
    whole = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
    batch = tokenizer(whole, padding=True, padding_side="right", return_tensors="pt")
    starts = torch.tensor([len(tokenizer.encode(prompt)) for prompt in prompts])
    counted = batch.attention_mask.bool() & (
        torch.arange(len(batch.input_ids[0])) >= starts[:, None]
    )
    if not counted[:, 1:].any():
        return math.inf
    hidden = model.base_model(batch.input_ids).last_hidden_state[:, :-1][counted[:, 1:]]
    targets = batch.input_ids[:, 1:][counted[:, 1:]]
    losses = [
        torch.nn.functional.cross_entropy(model.get_output_embeddings()(h), t, reduction="none")
        for h, t in zip(hidden.split(256), targets.split(256), strict=True)
    ]
    return math.exp(fmean(torch.cat(losses).tolist()))


def _causal(model: str | Path) -> PreTrainedModel:
    if Path(model, "adapter_config.json").exists():
        adapted = AutoPeftModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return adapted.merge_and_unload()
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def _tokenizer(model: str | Path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@cache
def _judge() -> PreTrainedModel:
    return AutoModelForSeq2SeqLM.from_pretrained(SECOND_JUDGE, dtype=torch.float32)


@cache
def _reader(model: str) -> PreTrainedModel:
    return _causal(model)
