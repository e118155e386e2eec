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
from autotune.search.objective import Objective
from autotune.store.run_folder import RunFolder
from benchmarks.kinds import gold
from benchmarks.kinds.kind import WORK, Kind, Task

_CURVES = ("reward", "lr", "update_kl", "kl", "entropy", "no_signal_groups", "score")


@dataclass(frozen=True)
class Outcome:
    start: float
    gold: float
    samples: list[str]
    result: dict
    """The product's own `result.json`."""
    incidents: dict[str, int]
    """How often each rule led to each action."""
    curves: dict[str, list[float | None]]
    cpu_seconds: float
    by_prompt: list[float]
    """The returned model's reward on each validation prompt."""

    @property
    def gain(self) -> float:
        return self.gold - self.start

    @property
    def rolled_back(self) -> bool:
        return any(incident.endswith(" rollback") for incident in self.incidents)


def outcome(kind: Kind, seed: int, values: Mapping[str, object], design: str) -> Outcome:
    """Kept on disk by `design`, so that a stopped benchmark goes on."""
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
    with tempfile.TemporaryDirectory() as scratch:
        name, settings = f"{design}/{kind.name}-{seed}-{digest}", {**values, "seed": seed}
        return Outcome(**remembered(name, lambda: asdict(run(kind, settings, Path(scratch)))))


def remembered(name: str, make: Callable[[], object]):
    if not (path := WORK / "outcomes" / f"{name}.json").exists():
        made = json.dumps(make())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(made)
    return json.loads(path.read_text())


def run(kind: Kind, values: Mapping[str, object], folder: Path) -> Outcome:
    task = kind.task()
    settings = {**task.values, **values, "tracking": [], "checkpoint.keep_gb": 0}
    if "run" in (arguments := settings.get("reward.function_kwargs", {})):
        settings["reward.function_kwargs"] = {**arguments, "run": f"{values['seed']} {folder}"}
    began = time.process_time()
    result = autotune.train(None, settings, out=folder, progress=False)
    assert result.status != "failed", result.reason
    seconds, records = time.process_time() - began, RunFolder(folder)
    worth, responses = _judged(task, folder / "model" if result.returned_step else task.model)
    pairs = zip(task.questions[:4], responses, strict=False)
    metrics = records.read_metrics()
    return Outcome(
        start=remembered(f"start/{kind.name}", lambda: _judged(task, task.model))[0],
        gold=worth,
        samples=[f"{question.prompt[-60:]}|{response}" for question, response in pairs],
        result=result.model_dump(mode="json", exclude={"versions"}),
        incidents=dict(Counter(f"{one.rule} {one.action}" for one in records.read_incidents())),
        curves={name: [getattr(step, name) for step in metrics] for name in _CURVES},
        cpu_seconds=seconds,
        by_prompt=list(Objective("score").returned(records, result).by_prompt),
    )


def _judged(task: Task, model: str | Path) -> tuple[float, list[str]]:
    responses = gold.respond(model, task.questions, task.response_tokens)
    return task.gold(task.questions, responses), responses
