"""What a kind of task is. The product meets it as it would a user's: as files and settings."""

import json
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

WORK = Path(os.environ.get("BENCH_WORK") or Path(__file__).parents[1] / ".work") / "kinds"
REWARDS = Path(__file__).with_name("rewards.py")
_VALIDATED, _TESTED, _GOLD = 64, 16, 256

Gold = Callable[[Sequence["Question"], Sequence[str]], float]


@dataclass(frozen=True)
class Question:
    prompt: str
    answer: str = ""


@dataclass(frozen=True)
class Task:
    values: Mapping[str, object]
    """The model, the data, the reward and the size of the run."""
    model: str
    """The starting model."""
    questions: Sequence[Question]
    """What the gold measure asks. No run trains on these or chooses by them."""
    response_tokens: int
    gold: Gold
    """The true worth of a model's responses, which the product never sees."""


@dataclass(frozen=True)
class Kind:
    name: str
    task: Callable[[], Task]
    middle_lr: float
    """The grid of fixed learning rates is this one, a third of it and 3 times it."""
    algorithm: str = "grpo"
    public: bool = True
    """Whether others wrote its data or its generator."""


def mean_of(reward: Callable[[str, str], float]) -> Gold:
    def gold(questions: Sequence[Question], responses: Sequence[str]) -> float:
        return fmean(map(reward, responses, (question.answer for question in questions)))

    return gold


def split(questions: Iterable[Question]) -> tuple[list[Question], dict[str, list[Question]]]:
    """The gold measure's questions, and the three sets that a run is given."""
    distinct = list({question.prompt: question for question in questions}.values())
    random.Random(0).shuffle(distinct)
    gold, rest = distinct[:_GOLD], distinct[_GOLD:]
    val, test = rest[:_VALIDATED], rest[_VALIDATED : _VALIDATED + _TESTED]
    return gold, {"train": rest[_VALIDATED + _TESTED :], "val": val, "test": test}


def size(steps: int, prompts: int, responses: int, tokens: int | None = None) -> dict[str, int]:
    limit = {"rollout.max_response_tokens": tokens} if tokens else {}
    return {"steps": steps, "data.batch_size": prompts, "rollout.n": responses, **limit}


def rewarded_by(reward: Callable[..., float]) -> dict[str, str]:
    return {"reward.function": f"{REWARDS}:{reward.__name__}"}


def data_files(name: str, **splits: Iterable[Question]) -> dict[str, str]:
    """Write each split as JSONL, and return the `data.*` settings that name them."""
    (folder := WORK / "data" / name).mkdir(parents=True, exist_ok=True)
    for part, questions in splits.items():
        rows = (
            {"prompt": q.prompt} | ({"answer": q.answer} if q.answer else {}) for q in questions
        )
        path, text = folder / f"{part}.jsonl", "\n".join(map(json.dumps, rows)) + "\n"
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    return {f"data.{part}": str(folder / f"{part}.jsonl") for part in splits}
