"""One of our own runs: its `metrics.jsonl`, and the result beside it."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from autotune.outside.logs.log_format import LogText
from autotune.outside.logs.records import Recorder
from trainer.errors import InputError
from trainer.signals import MEASURES, Signals, standing_steps


def read(text: LogText, recorder: Recorder) -> Iterator[Signals] | None:
    first = text.head.lstrip().partition("\n")[0]
    ours = first.startswith("{") and '"policy_step"' in first and '"data"' not in first
    return _records(text, recorder) if ours else None


def _records(text: LogText, recorder: Recorder) -> Iterator[Signals]:
    lines = enumerate(text.lines(), 1)
    every = [_decode(line, count) for count, line in lines if line.strip() and line[-1] == "\n"]
    steps = [signals for signals in every if signals.step > 0]
    kept = standing_steps(steps) or steps  # If none stands, they are all that there is to judge.
    recorder.format, recorder.records = "autotune", len(steps)
    if len(kept) < len(steps):
        recorder.notice(f"Steps that were taken back are left out: {len(steps) - len(kept):,}.")
    for signals in [one for one in every if one.step == 0] + kept:
        recorder.keys.best.update((name, name) for name in signals.row().keys() & MEASURES)
        yield signals
    _read_result(text.path, recorder)


def _decode(line: str, count: int) -> Signals:
    try:
        row = json.loads(line).items()
        numbers = {name: value for name, value in row if isinstance(value, int | float | None)}
        return Signals.of_row({k: math.nan if v is None else v for k, v in numbers.items()})
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"line {count} is damaged") from None


def _read_result(path: Path, recorder: Recorder) -> None:
    from autotune.store.run_folder import RunFolder  # Slow to import, and other logs do without.

    if (folder := RunFolder(path.parent)).metrics_path != path:
        return
    result = folder.read_result()
    if result is None:
        return
    if result.status == "failed":
        recorder.ending.fail(result.reason or "the run failed")
        return
    recorder.ending.finish()
    recorder.problems += result.problems
    if result.status == "stopped":
        recorder.notice(f"The run was stopped early: {(result.reason or '').rstrip('.')}.")
    if result.returned_step is not None and result.returned_step < result.steps:
        state = "healthy" if result.healthy else "not healthy"
        recorder.notice(f"It returned the model of step {result.returned_step}, which is {state}.")
