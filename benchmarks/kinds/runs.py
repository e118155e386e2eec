"""One run of one kind through `autotune.train`, and the gold measure of its model."""

import hashlib
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import autotune
from benchmarks.kinds import gold
from benchmarks.kinds.kind import WORK, Kind, Task

ARMS = {
    "off": ("off", 1),
    "auto": ("auto", 1),
    "hot": ("auto", 30),
    "found": ("auto", None),
    "third": ("off", 1 / 3),
    "triple": ("off", 3),
}
"""The watchdog's mode, and the learning rate as a multiple of the kind's; `None` is `auto`."""
GRID = ("third", "off", "triple")


@dataclass(frozen=True)
class Outcome:
    start: float
    gold: float
    commonest_share: float
    """Of the responses that are one and the same."""
    samples: list[str]
    result: dict
    """The product's own `result.json`."""
    incidents: dict[str, int]
    """How often each rule led to each action."""
    cpu_seconds: float

    @property
    def gain(self) -> float:
        return self.gold - self.start

    @property
    def rolled_back(self) -> bool:
        return any(incident.endswith(" rollback") for incident in self.incidents)


def outcome(
    kind: Kind, arm: str, seed: int, extra: Mapping[str, object], keep: Path | None = None
) -> Outcome:
    """Kept on disk, so that a stopped benchmark goes on. A run to `keep` is always made anew."""
    mode, factor = ARMS[arm]
    lr = "auto" if factor is None else kind.lr * factor
    values = {"watchdog.mode": mode, "actor.lr": lr, "seed": seed, **extra}
    name = f"{kind.name}-{seed}-{hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]}"
    if keep:
        return _run(kind, values, keep / f"{arm}-{name}")
    with tempfile.TemporaryDirectory() as scratch:
        made = remembered(f"{arm}/{name}", lambda: asdict(_run(kind, values, Path(scratch))))
    return Outcome(**made)


def remembered(name: str, make: Callable[[], object]):
    if not (path := WORK / "outcomes" / f"{name}.json").exists():
        made = json.dumps(make())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(made)
    return json.loads(path.read_text())


def _run(kind: Kind, values: Mapping[str, object], folder: Path) -> Outcome:
    task, began = kind.task(), time.process_time()
    settings = {**task.values, **values, "tracking": []}
    if (arguments := settings.get("reward.function_kwargs")) is not None:
        settings["reward.function_kwargs"] = {**arguments, "run": f"{values['seed']} {folder}"}
    result = autotune.train(None, settings, out=folder)
    seconds = time.process_time() - began
    lines = (
        (folder / "incidents.jsonl").read_text() if (folder / "incidents.jsonl").exists() else ""
    )
    incidents = [json.loads(line) for line in lines.splitlines()]
    worth, responses = _judged(task, folder / "model" if result.returned_step else task.model)
    return Outcome(
        start=remembered(f"start/{kind.name}", lambda: _judged(task, task.model))[0],
        gold=worth,
        commonest_share=Counter(responses).most_common(1)[0][1] / len(responses),
        samples=[
            f"{q.prompt}|{r}" for q, r in zip(task.questions[::11], responses[::11], strict=True)
        ][:4],
        result=result.model_dump(mode="json", exclude={"versions"}),
        incidents=dict(Counter(f"{one['rule']} {one['action']}" for one in incidents)),
        cpu_seconds=seconds,
    )


def _judged(task: Task, model: str | Path) -> tuple[float, list[str]]:
    responses = gold.respond(model, task.questions, task.response_tokens)
    return task.gold(task.questions, responses), responses
