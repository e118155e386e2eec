"""Questions that others wrote: files that the project does not ship, and `reasoning-gym`'s."""

import json
import re
from pathlib import Path

from benchmarks.kinds.kind import Question

DATA = Path(__file__).parents[3] / "shared" / "data"
"""Holds `tasks/NAME.jsonl`, with `prompt` and `answer`, and GSM8K's `gsm8k/test.jsonl`."""


def task_file(name: str) -> list[Question]:
    return [Question(row["prompt"], row["answer"]) for row in _rows(f"tasks/{name}.jsonl")]


def gsm8k_questions() -> list[str]:
    return [" ".join(row["question"].split()) for row in _rows("gsm8k/test.jsonl")]


def gsm8k_sentences() -> list[str]:
    return [one for text in gsm8k_questions() for one in re.split(r"(?<=[.?]) ", text)]


def gym(name: str, count: int, **settings: object) -> list[dict]:
    import reasoning_gym

    return list(reasoning_gym.create_dataset(name, size=count, seed=0, **settings))


def _rows(name: str) -> list[dict]:
    if not (path := DATA / name).exists():
        raise SystemExit(f"{path} is missing; docs/benchmarks.md says what it holds")
    return [json.loads(line) for line in path.read_text().splitlines()]
