"""JSON documents: `trainer_state.json`, a list of logged dicts, or a dict of lists."""

import json
import re
from collections.abc import Iterator
from itertools import zip_longest

from autotune.outside.logs.line_formats import flatten
from autotune.outside.logs.log_format import LogRow
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.text import LogText
from autotune.outside.logs.trainers.verl import file_record
from trainer.errors import InputError
from trainer.signals import Signals

_LIST_OF_DICTS = re.compile(r'(?m)^\s*\[(?=\s*\{)|"(?!data")\w+"\s*:\s*\[(?=\s*\{)')
_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_LEAD_IN = re.compile(r"(?:\s|(?://|```).*)*")
_SEPARATORS = re.compile(r"[\s,]*")
_LONGEST_RECORD = 1 << 20


def read(text: LogText, recorder: Recorder) -> Iterator[Signals] | None:
    if not _is_document(text.head):
        return None
    text.read_as_it_grows = False
    # `trainer_state.json` lies in a checkpoint, or beside them.
    folder = text.path.parent
    root = folder.parent if folder.name.startswith("checkpoint-") else folder
    for path in root.glob("checkpoint-*"):
        if (step := path.name.removeprefix("checkpoint-")).isdecimal():
            recorder.checkpoints.add(int(step), str(path))
    return recorder.add_all(_rows(text.head, text.rest, recorder))


def _is_document(head: str) -> bool:
    """Whether `head` begins one JSON document, as opposed to JSON lines or a console's `[INFO]`."""
    text = head[_LEAD_IN.match(head).end() :]  # type: ignore[union-attr]
    if re.match(r'\[\s*\{\s*"', text):
        return True
    if not re.match(r'\{\s*"', text):
        return False
    first, _, rest = text.partition("\n")
    if first.rstrip().endswith(("}", "},")) and rest.strip():
        return False
    return re.search(r'"\s*:\s*\[', text) is not None and '"data"' not in first[:200]


def _rows(head: str, chunks: Iterator[str], recorder: Recorder) -> Iterator[LogRow]:
    start = _HISTORY.search(head) or _LIST_OF_DICTS.search(head)
    if start is None:
        recorder.format = "json"
        yield from _columns(head, chunks)
        return
    is_state = "log_history" in start[0]
    recorder.format = "trl-trainer-state" if is_state else "json"
    if not is_state and '"epoch"' in head and '"learning_rate"' in head:
        recorder.format = "trl-log-history"
    after: list[str] = []
    for item in items(head[start.end() :], chunks, after):
        yield file_record(item) or LogRow(flatten(item))
    if is_state:
        _read_state(head[: start.start()] + "".join(after), recorder)


def items(
    text: str, chunks: Iterator[str], after: list[str] | None = None
) -> Iterator[dict[str, object]]:
    """Stream a list's dicts, and leave the text that follows in `after`. A torn end is no error."""
    decode, at = json.JSONDecoder().raw_decode, 0
    while True:
        gap = _SEPARATORS.match(text, at)
        at = gap.end() if gap else at
        if text.startswith("]", at):
            if after is not None:
                after += [text[at:], next(chunks, "")]
            return
        try:
            item, at = decode(text, at)
        except (ValueError, RecursionError) as error:
            more = next(chunks, None)
            if more is None and "}" not in text[getattr(error, "pos", at) :]:
                return
            if more is None or len(text) - at > _LONGEST_RECORD:
                raise InputError(f"the JSON is damaged near `{text[at : at + 60]}`") from None
            text, at = text[at:] + more, 0
        else:
            if isinstance(item, dict):
                yield item


def _read_state(text: str, recorder: Recorder) -> None:
    def count(key: str) -> int:
        found = re.search(rf'"{key}"\s*:\s*(\d{{1,12}})\s*[,}}]', text)
        return int(found[1]) if found else 0

    if 0 < count("max_steps") <= min(count("global_step"), 2 * (recorder.step or 0)):
        recorder.ending.finish()
    if count("save_steps"):
        recorder.checkpoints.saved_every(count("save_steps"))


def whole(head: str, chunks: Iterator[str], most_mb: int, what: str) -> str:
    pieces, size = [head], len(head)
    for chunk in chunks:
        pieces.append(chunk)
        if (size := size + len(chunk)) > most_mb << 20:
            raise InputError(f"{what} is read up to {most_mb} MB; save its metrics as CSV or JSONL")
    return "".join(pieces)


def _columns(head: str, chunks: Iterator[str]) -> Iterator[LogRow]:
    text = whole(head, chunks, 32, "a JSON dict of lists")
    try:
        document = flatten(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"the JSON is damaged ({error})") from None
    columns = {key: values for key, values in document.items() if isinstance(values, list)}
    longest = max(map(len, columns.values()), default=0)
    # A shorter list, such as validation scores, does not say at which steps it was measured.
    columns = {key: values for key, values in columns.items() if len(values) >= longest - 1}
    for values in zip_longest(*columns.values()):
        yield LogRow(dict(zip(columns, values, strict=True)))
