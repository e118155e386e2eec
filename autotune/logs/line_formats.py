"""The shapes that a line of metrics takes on a console: each trainer's, then home-made ones."""

import re

from autotune.integrations.log_format import PAIR, LineFormat, LogRow, json_object
from autotune.integrations.logs import TRAINERS
from autotune.logs.key_table import meaning

_STEP_WORD = re.compile(r"(?i)(?:step|iter|iteration|update)[ =:]+\d")


def _jsonl(line: str) -> LogRow | None:
    """One JSON object a line."""
    values = flatten(json_object(line))
    return LogRow(values) if _names(values, "step", "epoch", "reward") else None


def _key_values(line: str) -> LogRow | None:
    """`step 12 | reward=0.4 | kl: 0.01`"""
    if "eward" not in line or not _STEP_WORD.search(line):
        return None
    values = dict(PAIR.findall(line))
    return LogRow(values) if _names(values, "step") and _names(values, "reward") else None


# Once a log has shown one format, those below it are other people's lines.
LINE_FORMATS = (
    *(line_format for trainer in TRAINERS for line_format in trainer.line_formats),
    LineFormat("jsonl", _jsonl),
    LineFormat("text", _key_values),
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


def _names(values: dict[str, object], *signals: str) -> bool:
    return any((found := meaning(key)) and found[0] in signals for key in values)
