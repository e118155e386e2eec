"""The values of JSON lines, which are streamed, or of a JSON document, whose text is held whole."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from trainer.data.rows import DataRow
from trainer.errors import InputError

_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_LINE_BY_LINE = re.compile(r"\s*\S.*[^\s\[{,:]\s*\n\s*[^\s,\]}]")
"""The first line leaves nothing open, and the next does not go on from it."""
_HEAD_LINES = 20
_WRAPPERS = ("data", "rows", "records", "examples", "items", "prompts", "train")
_DECODER = json.JSONDecoder()


def json_rows(path: Path, lines: Iterator[str]) -> Iterator[DataRow]:
    head = list(islice(lines, _HEAD_LINES))
    try:
        if not _LINE_BY_LINE.match("".join(head)):
            yield from _document(path, "".join(chain(head, lines)))
            return
        for number, line in enumerate(chain(head, lines), 1):
            try:
                yield from list(_values(path, line, 0, number))
            except json.JSONDecodeError as error:
                problem = f"not valid JSON ({error.msg.removesuffix(' at')})"
                yield DataRow(f"{path}:{number}", {}, problem)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply") from None


def _document(path: Path, text: str) -> Iterator[DataRow]:
    if opening := re.match(r"\s*\[", text):
        text, closing, rest = text.rpartition("]")
        if not closing or rest.strip():
            raise InputError(f"{path}: the list that opens the file never closes; is it cut short?")
        return _values(path, text, opening.end(), 1)
    rows = list(_values(path, text, 0, 1))
    for name in _WRAPPERS if len(rows) == 1 else ():
        if isinstance(records := rows[0].fields.get(name), list):
            return (value_row(f"{path}, item {n}", one) for n, one in enumerate(records, 1))
    return iter(rows)


def _values(path: Path, text: str, position: int, line: int) -> Iterator[DataRow]:
    """Those from `position` on, where `text` begins at `line` of its file."""
    counted = 0
    while (gap := _SEPARATORS.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        value, position = _DECODER.raw_decode(text, counted)
        yield value_row(f"{path}:{line}", value)


def value_row(origin: str, value: object, padded: bool = False) -> DataRow:
    if isinstance(value, dict):
        return DataRow(origin, value, padded=padded)
    if isinstance(value, str | list):
        return DataRow(origin, {"prompt": value})
    return DataRow(origin, {}, f"expected an object with a prompt, found {json.dumps(value)}")
