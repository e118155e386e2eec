"""The shapes that a line of metrics takes on a console. Each parser gets one cleaned line."""

import json
import math
import re
from collections.abc import Callable

from autotune.logs.key_table import meaning
from autotune.logs.rows import Row, number

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|\.\d+|[nN]a[nN]\b|[iI]nf(?:inity)?\b)"
_VERL = re.compile(r"(?<![\w/])step:(\d{1,12}) - (?=[^\s:][^:]*:\S)")
_OPENRLHF = re.compile(r"Global step (\d{1,12}): (?=\{)")
_EPISODE_BAR = re.compile(r"Episode \[\d+/\d+\]:.*?\[[^\]]*?, (\w+=[^\]]*)\]")
_ITEM = re.compile(rf"""['"]([^'"]{{1,200}})['"]: ?(?:[\w.]+\()?['"]?({_NUMBER})(?=['"]?[,)}}])""")
_PAIR = re.compile(rf"(?<![\w/.-])([A-Za-z][\w/.-]{{0,80}}) ?[=: ] *({_NUMBER}%?)")
_STEP_WORD = re.compile(r"(?i)(?:step|iter|iteration|update)[ =:]+\d")


def verl_console(line: str) -> Row | None:
    """`step:12 - key:value - key:value`"""
    start = _VERL.search(line) if "step:" in line else None
    if start is None:
        return None
    items = (item.rpartition(":") for item in line[start.end() :].split(" - "))
    return Row({key: value for key, _, value in items}, int(start[1]))


def verl_jsonl(line: str) -> Row | None:
    """`{"step": 12, "data": {…}}`, where a NaN may be written as null."""
    record = _json_object(line) if '"data"' in line else None
    return verl_record(record) if record else None


def verl_record(record: dict[str, object]) -> Row | None:
    step, data = number(record.get("step")), record.get("data")
    if step is None or not math.isfinite(step) or not isinstance(data, dict):
        return None
    return Row({key: math.nan if item is None else item for key, item in data.items()}, int(step))


def openrlhf_console(line: str) -> Row | None:
    """`Global step 12: {'reward': 0.4, …}`"""
    start = _OPENRLHF.search(line) if "Global step" in line else None
    if start is None or "}" not in line:
        return None
    return Row(dict(_ITEM.findall(line, start.end())), int(start[1]))


def openrlhf_bar(line: str) -> Row | None:
    """Older releases show the step's metrics only at the end of the `Episode [1/3]` bar."""
    bar = _EPISODE_BAR.search(line) if "Episode [" in line else None
    return Row(dict(_PAIR.findall(bar[1]))) if bar else None


def trl_console(line: str) -> Row | None:
    """`{'loss': 0.1, 'reward': '0.4', 'epoch': 0.02}`"""
    start, end = line.find("{'"), line.rfind("}")
    if not 0 <= start < end:
        return None
    values = dict(_ITEM.findall(line, start, end + 1))
    # Config dumps and sample text are dicts too, but they carry no place in the run.
    placed = not values.keys().isdisjoint(("epoch", "step", "global_step", "episode"))
    trained = "loss" in values and ("reward" in values or "learning_rate" in values)
    return Row(values) if placed or trained or "train_runtime" in values else None


def jsonl(line: str) -> Row | None:
    """One JSON object a line."""
    record = _json_object(line)
    values = flatten(record) if record else {}
    return Row(values) if _names(values, "step", "epoch", "reward") else None


def key_values(line: str) -> Row | None:
    """A home-made `step 12 | reward=0.4 | kl: 0.01`."""
    if "eward" not in line or not _STEP_WORD.search(line):
        return None
    values = dict(_PAIR.findall(line))
    return Row(values) if _names(values, "step") and _names(values, "reward") else None


# Most specific first. Once a log has shown one format, those below it are other people's lines.
FORMATS: tuple[tuple[str, Callable[[str], Row | None]], ...] = (
    ("verl-console", verl_console),
    ("verl-jsonl", verl_jsonl),
    ("openrlhf-console", openrlhf_console),
    ("openrlhf-console", openrlhf_bar),
    ("trl-console", trl_console),
    ("jsonl", jsonl),
    ("text", key_values),
)


def flatten(record: dict[str, object]) -> dict[str, object]:
    """`{"train": {"reward": 1}}` as `{"train/reward": 1}`."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update({f"{key}/{inner}": item for inner, item in value.items()})
        else:
            flat[key] = value
    return flat


def _json_object(line: str) -> dict[str, object] | None:
    if not line.startswith("{"):
        return None
    try:
        record: dict[str, object] = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record


def _names(values: dict[str, object], *signals: str) -> bool:
    return any((found := meaning(key)) and found[0] in signals for key in values)
