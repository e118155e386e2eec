"""The work that both trainers are given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification

from benchmarks.speed.jobs import Job
from benchmarks.speed.random_model import save_random_model
from benchmarks.speed.tool_model import save_tool_model
from trainer.data.config import DataConfig
from trainer.data.hub import locate_model
from trainer.data.sources import read_sources
from trainer.data.template import ChatTemplate
from trainer.models.loading import load_tokenizer, quiet

_SUBJECTS = "film", "plot", "acting", "second half", "ending", "score", "script", "whole cast"
_OPENINGS = (
    "The {} was",
    "I thought that the {} would be",
    "Critics say the {} is",
    "To be honest, the {}",
    "After an hour, the {} felt",
    "Everyone I know found the {}",
    "As for the {}, it",
    "What struck me about the {} was",
    "On a second viewing, the {} seems",
    "Sadly or not, the {}",
)
# Every eleventh, so that neighbours differ in both parts.
_REVIEWS = tuple(o.format(s) for o, s in list(product(_OPENINGS, _SUBJECTS)) * 11)[::11]


@dataclass(frozen=True)
class Workloads:
    threads: int
    device: str
    scratch: Path
    gsm8k: Path | None = None

    def grpo(self, times: int = 1) -> Job:
        model = str(locate_model("EleutherAI/pythia-14m", "model"))
        return Job(model, _REVIEWS[: 8 * times], 4, 32, self.threads, self.device)

    def ppo(self) -> Job:
        job = replace(self.grpo(), algorithm="ppo", prompts=_REVIEWS[:32], n=1)

        def build(folder: Path) -> None:
            scorer = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1)
            scorer.save_pretrained(folder)
            load_tokenizer(job.model).save_pretrained(folder)

        return replace(job, reward_model=self._built("reward-model", build))

    def lora(self) -> Job:
        """The two questions are those at the quartiles of length."""
        model = str(locate_model("HuggingFaceTB/SmolLM2-135M-Instruct", "model"))
        source = str(self.gsm8k or "openai/gsm8k:main")
        questions = sorted(
            read_sources(source, "--gsm8k", DataConfig()).train, key=lambda q: len(q.plain)
        )
        chosen = questions[len(questions) // 4], questions[3 * len(questions) // 4]
        tokenizer = load_tokenizer(model)
        prompts = tuple(ChatTemplate(tokenizer).prompt(one.messages) for one in chosen)
        return Job(model, prompts, 4, 64, self.threads, self.device, lora_rank=16)

    def tools(self) -> Job:
        """TRL counts the tool's results towards the length, so the limit is out of reach."""
        job = replace(self.grpo(), response_tokens=192, turns=3)
        build = partial(save_tool_model, job.model, job.prompts)
        return replace(job, model=self._built("tool-model", build))

    def qwen_shape(self) -> Job:
        prompts = tuple(" ".join(_REVIEWS[start : start + 4]) for start in range(0, 32, 4))
        return Job(
            self._built("qwen-shape", save_random_model), prompts, 8, 256, self.threads, self.device
        )

    def _built(self, name: str, build: Callable[[Path], None]) -> str:
        torch.manual_seed(0)
        with quiet():
            build(self.scratch / name)
        return str(self.scratch / name)
