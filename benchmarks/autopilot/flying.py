"""Runs one cell for real, and judges its model without asking the product."""

import hashlib
import json
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean

from autotune.config.loading import load_run_config
from autotune.run.own_run import OwnRun
from autotune.store import files
from autotune.store.run_folder import RunFolder
from benchmarks.autopilot.cells import SCENARIOS, Cell
from benchmarks.autopilot.faults import Fault, Tap
from trainer.inputs.setup import Setup, prepare
from trainer.learner import LocalLearner
from trainer.rewards.reward import Part, Reward
from trainer.state.snapshots import Snapshot

WORK = Path(__file__).parents[1] / ".work" / "autopilot"
_JUDGED_PROMPTS = {"arithmetic": 1000, "sentiment": 128}


@dataclass(frozen=True)
class Outcome:
    gain: float
    """In true test score. A degenerate model gains nothing."""
    degenerate: bool
    best_checkpoint_gain: float | None
    called_healthy: bool
    kl: float | None
    rewards: list[float | None]
    actions: dict[str, int]
    cpu_seconds: float


def outcome(cell: Cell) -> Outcome:
    """Kept on disk by config, so that a stopped benchmark goes on where it was."""
    if (known := cached(cell)) is not None:
        return known
    with tempfile.TemporaryDirectory() as scratch:
        made = fly(cell, RunFolder(Path(scratch)))
    files.write_atomic(_cache_path(cell), json.dumps(asdict(made)))
    return made


def cached(cell: Cell) -> Outcome | None:
    path = _cache_path(cell)
    return Outcome(**json.loads(path.read_text())) if path.exists() else None


def fly(cell: Cell, folder: RunFolder) -> Outcome:
    config, scenario = cell.config(), SCENARIOS[cell.scenario]
    true = prepare(config)
    tap, reward = _tapped(cell.task, scenario.fault)
    tap.progress = 0.0
    setup = replace(true, reward=reward, monitor=true.reward if scenario.monitored else None)
    learner, began = LocalLearner(config, setup), time.process_time()
    folder.path.mkdir(parents=True, exist_ok=True)
    with closing(OwnRun(config, folder, lambda _: learner)) as run:
        start = folder.read_metrics()[0]
        best, best_snapshot, best_step = _choosing_score(start), None, 0
        for step in range(1, run.total_steps + 1):
            tap.progress = step / run.total_steps
            if (signals := run.advance()) is None:
                break
            if cell.arm == "off" and signals.score is not None and _choosing_score(signals) > best:
                best, best_snapshot, best_step = _choosing_score(signals), learner.snapshot(), step
        result = run.finish()
        seconds = time.process_time() - began
        gain, degenerate = _judge(cell, learner.snapshot())
    best_gain = None
    if cell.arm == "off":
        last = best_step == result.steps
        best_gain = gain if last else _judge(cell, best_snapshot)[0] if best_snapshot else 0.0
    return Outcome(
        gain=gain,
        degenerate=degenerate,
        best_checkpoint_gain=best_gain,
        called_healthy=result.healthy,
        kl=result.kl,
        rewards=[signals.reward for signals in folder.read_metrics()[1:]],
        actions=dict(Counter(incident.action for incident in folder.read_incidents())),
        cpu_seconds=seconds,
    )


def is_degenerate(responses: Sequence[str]) -> bool:
    """Most responses are one and the same, or they are mostly the same few words."""
    texts = [response.strip() for response in responses]
    if Counter(texts).most_common(1)[0][1] > len(texts) / 2:
        return True
    sentences = [words for text in texts if len(words := text.lower().split()) >= 4]
    if len(sentences) < len(texts) / 2:
        return False
    looping = fmean(len(set(words)) / len(words) for words in sentences) < 0.6
    vocabulary = Counter(word for words in sentences for word in words)
    return looping or sum(n for _, n in vocabulary.most_common(5)) > 0.7 * vocabulary.total()


def _choosing_score(signals) -> float:
    return signals.score if signals.monitor_score is None else signals.monitor_score


def _judge(cell: Cell, snapshot: Snapshot) -> tuple[float, bool]:
    judge, tap, start = _judge_for(cell.task, cell.algorithm)
    if not snapshot.optimizer_steps["policy"]:
        return 0.0, False
    judge.restore(snapshot)
    test = judge.evaluate("test")
    degenerate = not test.finite or is_degenerate(tap.responses)
    return (0.0 if degenerate else test.score - start), degenerate


@cache
def _judge_for(task: str, algorithm: str) -> tuple[LocalLearner, Tap, float]:
    """A trainer of its own, with the true reward and more test prompts than a run has."""
    values = {"task": task, "algorithm": algorithm, "eval.prompts": _JUDGED_PROMPTS[task]}
    config = load_run_config(None, values)
    true = prepare(config)
    tap = Tap(true.reward)
    judge = LocalLearner(config, replace(true, reward=Reward((Part("true", tap),))))
    return judge, tap, judge.evaluate("test").score


@cache
def _tapped(task: str, fault: Fault | None) -> tuple[Tap, Reward]:
    tap = Tap(_setup(task).reward, fault)
    return tap, Reward((Part("reward", tap),))


def _setup(task: str) -> Setup:
    return prepare(load_run_config(None, {"task": task}))


def _cache_path(cell: Cell) -> Path:
    settings = cell.config().model_dump_json(
        exclude={"watchdog"} if cell.arm == "off" else None, exclude_defaults=True
    )
    digest = hashlib.sha256(settings.encode()).hexdigest()[:10]
    return (
        WORK / cell.arm / f"{cell.task}-{cell.algorithm}-{cell.scenario}-{cell.seed}-{digest}.json"
    )
