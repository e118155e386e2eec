"""The work that both sides are given: the same model, files, reward and number of responses."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.kinds import gold, open_half, sealed_half
from benchmarks.kinds.kind import Question, Task, size
from benchmarks.kinds.pretrained import PYTHIA

PROMPTS, RESPONSES = 8, 8
TASKS = {
    "copy_opening": (sealed_half.copy_opening, 32),
    "find_number": (sealed_half.find_number, 32),
    "intent": (open_half.intent, 60),
}
"""With the steps of a trial."""


@cache
def task_named(name: str) -> Task:
    """On the model as it is published, with its whole vocabulary."""
    make, steps = TASKS[name]
    task = make()
    values = {**task.values, **size(steps, PROMPTS, RESPONSES), "model.path": PYTHIA}
    return replace(task, values=values, model=PYTHIA)


def questions(task: Task, split: str) -> list[Question]:
    lines = Path(task.values[f"data.{split}"]).read_text().splitlines()
    return [Question(**json.loads(line)) for line in lines]


def tested(task: Task, model: str | Path) -> float:
    """With transformers alone, on prompts that neither side has seen."""
    return task.gold(task.questions, gold.respond(model, task.questions, task.response_tokens))
