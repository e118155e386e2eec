"""The shapes that a line of metrics takes on a console: each trainer's, then home-made ones."""

from autotune.outside.logs.home_made import PrintedTable, pairs
from autotune.outside.logs.key_table import meaning
from autotune.outside.logs.log_format import LineFormat, LogRow, json_object
from autotune.outside.logs.trainers import TRAINERS

_PLACED = ("step", "epoch", "reward")


def _jsonl(line: str) -> LogRow | None:
    """One JSON object a line."""
    values = flatten(json_object(line))
    placed = any(found and found[0] in _PLACED for found in map(meaning, values))
    return LogRow(values) if placed else None


def line_formats() -> tuple[LineFormat, ...]:
    """Once a log has shown one format, those below it are other people's lines."""
    return (
        *(line_format for trainer in TRAINERS for line_format in trainer.line_formats),
        LineFormat("jsonl", _jsonl),
        LineFormat("table", PrintedTable().parse),
        LineFormat("text", pairs),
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
