"""Fits a reward model to preference pairs, with the Bradley–Terry loss."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from trainer.data.examples import Example
from trainer.data.folders import new_folder
from trainer.data.hub import locate_model
from trainer.data.splits import Splits
from trainer.errors import InputError
from trainer.models.config import ModelConfig
from trainer.models.loading import load_config, loading, quiet
from trainer.models.placement import place
from trainer.progress import tracked
from trainer.rewards.classifier import ClassifierScorer
from trainer.rewards.classifier_input import ClassifierInput, token_limit
from trainer.rewards.pairs import Accuracy, accuracy, pairs_of

_CENTRING = 0.01
"""The pair loss ignores a shift of all scores. This holds them near 0, as clipping expects."""
_WARMUP_SHARE = 0.05
_FEWEST_UPDATES, _MOST_EPOCHS = 100, 5


@dataclass(frozen=True, slots=True)
class FitSettings:
    model: str
    epochs: int | None
    """If `None`: one, or a few where one would make too few updates."""
    lr: float
    batch_size: int
    """Prompts in one update."""
    max_tokens: int
    seed: int


@dataclass(frozen=True, slots=True)
class Fit:
    held_out: Accuracy
    by_length: Accuracy
    """The accuracy of always preferring the longer response."""
    truncated: float
    """Share of the training texts that lost their start."""


def fit_reward_model(splits: Splits, settings: FitSettings, out: Path) -> Fit:
    """Train, save to `out` and measure.

    Held-out prompts choose nothing, so validation and test are measured together.
    """
    held_out = (*splits.val, *splits.test)
    with new_folder(out) as folder, torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        model, reader = _load(settings)
        _train(model, reader, splits.train, settings)
        with quiet():
            model.save_pretrained(folder)
        reader.tokenizer.save_pretrained(folder)
    del model
    # Measured on the saved folder, by the code that scores during training.
    scorer = ClassifierScorer(str(out), "the reward model", ModelConfig(), None, None)
    scores = [scorer([one] * len(one.stored), [r.text for r in one.stored]) for one in held_out]
    lengths = [[len(response.text) for response in one.stored] for one in held_out]
    encoded = reader.encode([reader.text(one, r.text) for one in splits.train for r in one.stored])
    truncated = sum(len(tokens) > reader.max_tokens for tokens in encoded) / len(encoded)
    return Fit(accuracy(held_out, scores), accuracy(held_out, lengths), truncated)


def _load(settings: FitSettings) -> tuple[Any, ClassifierInput]:
    path = locate_model(settings.model, "--model")
    with loading("sequence classifier", settings.model):
        tokenizer = AutoTokenizer.from_pretrained(path, mistral_format=False)
        loaded: Any = AutoModelForSequenceClassification.from_pretrained(
            path,
            num_labels=1,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model, report = loaded
    fresh = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    for name, weight in model.named_parameters():
        # A random head scores at random, which a short training would spend itself undoing.
        if name in fresh and len(weight) == 1:
            torch.nn.init.zeros_(weight)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    tokenizer.model_max_length = token_limit(tokenizer, model.config, settings.max_tokens)
    return model, ClassifierInput(tokenizer, tokenizer.model_max_length)


def _train(
    model: Any, reader: ClassifierInput, examples: Sequence[Example], settings: FitSettings
) -> None:
    placement = place(ModelConfig(), load_config(model.name_or_path))
    model.to(placement.device)
    batches = _batches(examples, settings)
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, fused=True)
    for done, batch in enumerate(tracked(batches, "Training", "updates", len(batches))):
        warmup = (done + 1) / max(1, _WARMUP_SHARE * len(batches))
        optimizer.param_groups[0]["lr"] = settings.lr * min(warmup, 1 - done / len(batches))
        total = 0.0
        # One at a time: a prompt's responses pad well, and memory stays small.
        for example in batch:
            with placement.autocast():
                loss = _loss(model, reader, example) / len(batch)
            loss.backward()
            total += loss.item()
        if not math.isfinite(total):
            raise InputError(f"the loss became {total} at update {done + 1}; lower --lr")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _batches(examples: Sequence[Example], settings: FitSettings) -> list[list[Example]]:
    rng, size = random.Random(settings.seed), settings.batch_size
    enough = math.ceil(_FEWEST_UPDATES / math.ceil(len(examples) / size))
    batches = []
    for _ in range(settings.epochs or min(enough, _MOST_EPOCHS)):
        order = rng.sample(examples, len(examples))
        batches += [order[start : start + size] for start in range(0, len(order), size)]
    return batches


def _loss(model: Any, reader: ClassifierInput, example: Example) -> Tensor:
    texts = [reader.text(example, response.text) for response in example.stored]
    rows = [torch.tensor(row, device=model.device) for row in reader.rows(texts)]
    tokens_BL = pad_sequence(rows, batch_first=True, padding_value=model.config.pad_token_id)
    mask_BL = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    scores_B: Tensor = model(input_ids=tokens_BL, attention_mask=mask_BL).logits[:, 0].float()
    better, worse = (list(side) for side in zip(*pairs_of(example), strict=True))
    return -logsigmoid(scores_B[better] - scores_B[worse]).mean() + _CENTRING * scores_B.mean() ** 2
