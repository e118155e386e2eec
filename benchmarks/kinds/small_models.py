"""Tasks for a two-layer model that has learned from a careless teacher, and so has room to gain."""

import random
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.kinds import rewards
from benchmarks.kinds.kind import WORK, Question, Task, data_files, mean_of, rewarded_by, split

Teacher = Callable[[Question, random.Random], str]
_END, _IGNORED = "<|endoftext|>", -100
_STEPS, _BATCH, _LR = 500, 64, 3e-3


def small_task(
    name: str,
    questions: Sequence[Question],
    teacher: Teacher,
    values: Mapping[str, object],
    reward: Callable[[str, str], float] = rewards.exact,
) -> Task:
    asked, given = split(questions)
    folder = WORK / "models" / name
    if not folder.exists():
        _teach(given["train"], teacher, partial := folder.with_suffix(".partial"))
        shutil.move(partial, folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    limit = max(map(len, tokenizer([question.answer for question in asked]).input_ids)) + 1
    settings = {
        "model.path": str(folder),
        **data_files(name, **given),
        "rollout.max_response_tokens": limit,
        **rewarded_by(reward),
        **values,
    }
    return Task(settings, str(folder), asked, limit, mean_of(reward))


def slips(chance: float) -> Teacher:
    """A teacher who writes each digit of the answer at random, with this chance."""

    def teacher(question: Question, rng: random.Random) -> str:
        slipped = (c.isdigit() and rng.random() < chance for c in question.answer)
        pairs = zip(question.answer, slipped, strict=True)
        return "".join(str(rng.randrange(10)) if slip else c for c, slip in pairs)

    return teacher


def guesses(chance: float, answers: Sequence[str]) -> Teacher:
    """A teacher who gives any of the answers, with this chance."""
    return lambda question, rng: rng.choice(answers) if rng.random() < chance else question.answer


def _teach(questions: Sequence[Question], teacher: Teacher, folder: Path) -> None:
    rng, tokenizer = random.Random(0), _tokenizer(questions, teacher)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        initializer_range=0.05,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    for step in range(_STEPS):
        batch = rng.sample(questions, _BATCH)
        prompts = tokenizer([question.prompt for question in batch]).input_ids
        answers = tokenizer([teacher(question, rng) + _END for question in batch]).input_ids
        pairs = list(zip(prompts, answers, strict=True))
        tokens = _padded([prompt + answer for prompt, answer in pairs], 0)
        labels = _padded([[_IGNORED] * len(prompt) + answer for prompt, answer in pairs], _IGNORED)
        model(tokens, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = _LR * min(1, (step + 1) / 30, 2 * (1 - step / _STEPS))
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _padded(rows: list[list[int]], filler: int) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [filler] * (width - len(row)) for row in rows])


def _tokenizer(questions: Sequence[Question], teacher: Teacher) -> PreTrainedTokenizerFast:
    """A token for each word of the task and for each digit, and bytes for anything else."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    rng = random.Random(0)
    texts = (text for one in questions for text in (one.prompt, teacher(one, rng)))
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)
