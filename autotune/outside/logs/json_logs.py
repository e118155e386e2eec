"""JSON documents: `trainer_state.json`, a list of dicts, a dict of lists, or a saved console."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from pydantic_core import from_json

from autotune.outside.logs import console, notebooks
from autotune.outside.logs.log_format import LogRow, LogText, flatten, number
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.trainers.verl import file_record
from trainer.errors import InputError
from trainer.signals import Signals

_LEAD_IN = re.compile(r"\A(?:\s|(?://|```).*)*")
_LAST_COMMA = re.compile(r",\s*\}\s*\Z")
_LONGEST_MB = 512


def read(text: LogText, recorder: Recorder) -> Iterator[Signals] | None:
    head = _LEAD_IN.sub("", text.head)
    if not _is_document(head):
        return None
    document = _parse(head + text.rest.read(_LONGEST_MB << 20))
    parts = flatten(document) if isinstance(document, dict) else {"": document}
    lists = {key: part for key, part in parts.items() if isinstance(part, list)}
    found = (part for part in lists.values() if part and isinstance(part[0], dict))
    items = [item for item in lists.get("log_history") or next(found, []) if isinstance(item, dict)]
    if "cells" in lists:
        printed = notebooks.chosen_output(items, recorder)
    elif items and "stream_name" in items[0]:  # Kaggle's log.
        printed = "".join(str(item.get("data", "")) for item in items)
    else:
        return _records(items or _columns(lists), parts, text, recorder)
    return console.read(text._replace(head=printed), recorder)


def _is_document(head: str) -> bool:
    """Whether `head` begins one JSON document, as opposed to JSON lines or a console's `[INFO]`."""
    first, _, rest = head.partition("\n")
    many = first.rstrip().endswith(("}", "},")) and rest.strip()
    has_list = re.match(r'\{\s*"', head) and re.search(r'"\s*:\s*\[', head)
    return bool(re.match(r'\[\s*\{\s*"', head) or (has_list and not many))


def _parse(text: str) -> Any:
    """A document that is still being written is read up to its last whole record."""
    if len(text) > _LONGEST_MB << 20:
        raise InputError(f"JSON is read up to {_LONGEST_MB} MB; save it as CSV or JSONL")
    text = _LAST_COMMA.sub("}", text)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if getattr(error, "pos", -1) > (end := text.rfind("}")) >= 0:
            with suppress(ValueError):
                return from_json(text[: end + 1].encode(errors="replace"), allow_partial=True)
        raise InputError(f"the JSON is damaged ({error})") from None


def _columns(lists: dict[str, list[object]]) -> list[dict[str, object]]:
    longest = max(map(len, lists.values()), default=0)
    # A shorter list, such as validation scores, does not say at which steps it was measured.
    columns = {key: values for key, values in lists.items() if len(values) >= longest - 1}
    return [dict(zip(columns, row, strict=True)) for row in zip_longest(*columns.values())]


def _records(
    items: list[dict[str, object]], state: dict[str, object], text: LogText, recorder: Recorder
) -> Iterator[Signals]:
    of_trl = any(item.keys() >= {"epoch", "learning_rate"} for item in items)
    history = "trl-log-history" if of_trl else "json"
    recorder.format = "trl-trainer-state" if "log_history" in state else history
    # `trainer_state.json` lies in a checkpoint, or beside them.
    folder = text.path.parent
    root = folder.parent if folder.name.startswith("checkpoint-") else folder
    for path in root.glob("checkpoint-*"):
        if (step := path.name.removeprefix("checkpoint-")).isdecimal():
            recorder.checkpoints.add(int(step), str(path))
    yield from recorder.add_all(file_record(item) or LogRow(flatten(item)) for item in items)
    last, most = (number(state.get(key)) or 0 for key in ("global_step", "max_steps"))
    if 0 < most <= min(last, 2 * (recorder.step or 0)):
        recorder.ending.finish()
