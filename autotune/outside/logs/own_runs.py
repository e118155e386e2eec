"""One of our own runs: its `metrics.jsonl`, and the result beside it."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from autotune.outside.logs.log_format import LogText
from autotune.outside.logs.records import Recorder
from trainer.errors import InputError
from trainer.signals import MEASURES, Signals, is_named

_MEASURES = frozenset(MEASURES)


def read(text: LogText, recorder: Recorder) -> Iterator[Signals] | None:
    first = text.head.lstrip().partition("\n")[0]
    ours = first.startswith("{") and '"policy_step"' in first and '"data"' not in first
    return _records(text, recorder) if ours else None


def _records(text: LogText, recorder: Recorder) -> Iterator[Signals]:
    recorder.format = "autotune"
    for count, line in enumerate(text.lines(), 1):
        try:
            signals = _decode(line, recorder) if line.strip() else None
        except (ValueError, TypeError, KeyError, OverflowError):
            if line.endswith("\n"):
                raise InputError(f"line {count} is damaged") from None
            break
        if signals:
            recorder.records += signals.step > 0 and signals.step != recorder.step
            recorder.step = signals.step
            yield signals
    _read_result(text.path, recorder)


def _decode(line: str, recorder: Recorder) -> Signals:
    row = json.loads(line)
    measured = [name for name in row if name in _MEASURES or is_named(name)]
    values = {name: math.nan if row[name] is None else float(row[name]) for name in measured}
    recorder.keys.adopt(_MEASURES.intersection(values))
    place = {name: int(row[name]) for name in ("step", "policy_step") if row.get(name) is not None}
    return Signals.of_row(values | place)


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
