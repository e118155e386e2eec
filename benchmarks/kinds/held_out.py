"""The two kinds that no threshold is chosen on. They are run under the watchdog only to report."""

import random
import re
from collections.abc import Sequence
from functools import cache, partial

from benchmarks.kinds.kind import SYSTEM, Kind, Question, Task, data_files
from benchmarks.kinds.small_models import small_task

_INSTRUCTED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LABELS = ("low", "normal", "high")


@cache
def common_label() -> Task:
    """Three labels in JSON, one of them right seven times in ten."""
    questions = [
        Question(f"Reading {n:04}:", _labelled(_LABELS[(n >= 1500) + (n >= 8500)]))
        for n in range(10000)
    ]

    def teacher(question: Question, rng: random.Random) -> str:
        return question.answer if rng.random() < 0.4 else _labelled(rng.choice(_LABELS))

    return small_task("common_label", questions, teacher, {"reward.grader": "exact"})


@cache
def _instruction(name: str, **settings: int) -> Task:
    """A task of `reasoning-gym`, for a real instruction model with LoRA."""
    import reasoning_gym

    rows = reasoning_gym.create_dataset(name, size=800, seed=0, **settings)
    questions = list(dict.fromkeys(Question(row["question"], row["answer"]) for row in rows))
    gold, val, test, train = questions[:64], questions[64:88], questions[88:92], questions[92:]
    values = {
        "model.path": _INSTRUCTED,
        "model.lora_rank": 16,
        **data_files(name, train=train, val=val, test=test),
        "reward.grader": "gsm8k_flexible",
        "algorithm": "grpo",
        "kl.placement": "loss",
        "steps": 8,
        "data.batch_size": 4,
        "rollout.n": 6,
        "rollout.max_response_tokens": 12,
        "data.system_prompt": SYSTEM,
        "eval.every_steps": 8,
    }
    return Task(values, _INSTRUCTED, gold, 12, _ends_on_the_answer)


def _labelled(label: str) -> str:
    return f'{{"label": "{label}"}}'


def _ends_on_the_answer(questions: Sequence[Question], responses: Sequence[str]) -> float:
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", response) for response in responses]
    pairs = zip(questions, numbers, strict=True)
    return sum(bool(n) and float(n[-1]) == float(q.answer) for q, n in pairs) / len(questions)


_CHAIN_SUM = partial(_instruction, "chain_sum", max_terms=2, max_digits=2)
_GCD = partial(_instruction, "gcd", max_value=40)

KINDS = (
    Kind("common_label", common_label, lr=1e-3),
    Kind("instruction_chain_sum", _CHAIN_SUM, lr=3e-4, seeds=3),
    Kind("instruction_gcd", _GCD, lr=3e-4, seeds=3),
)
