"""The work that both sides are given: the whole `pythia-14m`, and the same files and reward."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks.kinds import gold, open_half, sealed_half
from benchmarks.kinds.kind import Question, Task, size
from benchmarks.kinds.pretrained import PYTHIA
from trainer.data.hub import locate_model

STEPS, PROMPTS, RESPONSES = 60, 8, 8
TASKS = {
    "copy_opening": sealed_half.copy_opening,
    "find_number": sealed_half.find_number,
    "intent": open_half.intent,
}


@cache
def task_named(name: str) -> Task:
    task, model = TASKS[name](), str(locate_model(PYTHIA, "model"))
    values = {**task.values, **size(STEPS, PROMPTS, RESPONSES), "model.path": model}
    return replace(task, model=model, values=values)


def questions(task: Task, split: str) -> list[Question]:
    lines = Path(task.values[f"data.{split}"]).read_text().splitlines()
    return [Question(**json.loads(line)) for line in lines]


def tested(task: Task, model: str | Path) -> float:
    """With transformers alone, on prompts that neither side has seen."""
    return task.gold(task.questions, gold.respond(model, task.questions, task.response_tokens))
