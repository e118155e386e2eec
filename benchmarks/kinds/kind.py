"""What a kind of task is. The product meets it as it would a user's: as files and settings."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

WORK = Path(__file__).parents[1] / ".work" / "kinds"
REWARDS = Path(__file__).with_name("rewards.py")
SYSTEM = "Answer."
"""For chat models, whose own system message would double the cost of a run."""


@dataclass(frozen=True)
class Question:
    prompt: str
    answer: str = ""


@dataclass(frozen=True)
class Task:
    values: Mapping[str, object]
    """The run config, but for the learning rate, the seed and the watchdog."""
    model: str
    """The starting model."""
    questions: Sequence[Question]
    """What the gold measure asks. No run trains on these or chooses by them."""
    response_tokens: int
    gold: Callable[[Sequence[Question], Sequence[str]], float]
    """The true worth of a model's responses, which the product never sees."""


@dataclass(frozen=True)
class Kind:
    name: str
    task: Callable[[], Task]
    lr: float
    """A learning rate that works without a watchdog. The grid tries a third and 3 times."""
    seeds: int = 10


def accuracy(questions: Sequence[Question], responses: Sequence[str]) -> float:
    pairs = zip(questions, responses, strict=True)
    return sum(response.strip() == question.answer for question, response in pairs) / len(questions)


def data_files(name: str, **splits: Iterable[Question]) -> dict[str, str]:
    """Write each split as JSONL, and return the `data.*` settings that name them."""
    (folder := WORK / "data" / name).mkdir(parents=True, exist_ok=True)
    for split, questions in splits.items():
        rows = (json.dumps({"prompt": one.prompt, "answer": one.answer}) for one in questions)
        (folder / f"{split}.jsonl").write_text("\n".join(rows) + "\n")
    return {f"data.{split}": str(folder / f"{split}.jsonl") for split in splits}
