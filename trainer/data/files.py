"""Reads the rows of a Parquet, JSONL, JSON, CSV or text file, each with its place in the file."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from trainer.data.hub import first_line
from trainer.data.tables import column_name, read_table
from trainer.data.text import Notify, open_bytes, open_text
from trainer.errors import InputError

SUFFIXES = (".parquet", ".pq", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".text")
_SPACE = re.compile(r"\s*")
_SEPARATORS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True, slots=True)
class DataRow:
    origin: str
    fields: Mapping[str, object]
    problem: str | None = None
    """Why the row could not be parsed. The caller decides whether that stops the reading."""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, is_known: Callable[[str], bool], notify: Notify) -> Iterator[DataRow]:
    """`is_known` recognises column names, which is how a table's header is found."""
    suffix = suffix_of(path)
    with open_bytes(path) as binary:
        if suffix in (".parquet", ".pq") or binary.peek().startswith(b"PAR1"):
            yield from _parquet_rows(path, binary.read())
            return
    with open_text(path, notify=notify) as stream:
        head = list(islice(stream, 200))
        first, lines = "".join(head).lstrip().partition("\n")[0], chain(head, stream)
        if suffix in (".csv", ".tsv"):
            yield from _table_rows(path, lines, is_known)
        elif suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*"|\[\s*(\{|$)', first):
            yield from _json_rows(path, "".join(lines))
        elif "\t" in first and any(map(is_known, first.split("\t"))):
            # Spreadsheets save "Unicode text" as .txt, with tabs.
            yield from _table_rows(path, lines, is_known)
        elif suffix in (".txt", ".text"):
            yield from _text_rows(path, lines)
        else:
            raise InputError(f"{path}: unknown kind of file; use one of {', '.join(SUFFIXES)}")


def _parquet_rows(path: Path, content: bytes) -> Iterator[DataRow]:
    import pyarrow
    import pyarrow.parquet

    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer, not the data; run `git lfs pull`")
    try:
        records = (
            pyarrow.parquet.ParquetFile(io.BytesIO(content)).read(use_threads=False).to_pylist()
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file ({first_line(error)})") from None
    for number, record in enumerate(records, 1):
        yield DataRow(f"{path}, row {number}", record)


def _text_rows(path: Path, lines: Iterable[str]) -> Iterator[DataRow]:
    for number, line in enumerate(lines, 1):
        if text := line.replace("\ufeff", "").strip():
            yield DataRow(f"{path}:{number}", {"prompt": text})


def _table_rows(
    path: Path, lines: Iterable[str], is_known: Callable[[str], bool]
) -> Iterator[DataRow]:
    table = read_table(lines, str(path), is_known)
    names = [column_name(cell) for cell in table.header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}:{table.header_line}: two columns are called `{twice[0]}`")
    width = max(index for index, name in enumerate(["", *names]) if name or not index)
    for line, cells in table.rows:
        problem = None
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            problem = f"{len(cells)} cells, but the header has {width}"
            if len(cells) > width:
                problem += f"; put quotes around text that holds {table.delimiter!r}"
        fields = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
        yield DataRow(f"{path}:{line}", fields, problem)


def _json_rows(path: Path, text: str) -> Iterator[DataRow]:
    """One list, one object around a list, or any run of values, whatever the suffix says."""
    start = _skip(_SPACE, text, 0)
    listed = text.startswith("[", start) and not re.match(r"\[.*\][ \t]*\n\s*\[", text[start:])
    if listed and not text.rstrip().endswith("]"):
        raise InputError(f"{path}: the list that opens the file never closes; is it cut short?")
    body = text[: text.rindex("]")] if listed else text
    rows = list(_json_values(path, body, start + listed))
    inner = _wrapped_records(rows[0].fields) if len(rows) == 1 and not listed else None
    if inner is None:
        return iter(rows)
    return (_row(f"{path}, item {number}", value) for number, value in enumerate(inner, 1))


def _json_values(path: Path, text: str, position: int) -> Iterator[DataRow]:
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (position := _skip(_SEPARATORS, text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except RecursionError:
            raise InputError(f"{path}:{line}: the JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            if (position and text[position - 1] != "\n") or text.startswith("{\n", position):
                # Inside an indented document there is no safe place to go on from.
                raise InputError(f"{path}:{error.lineno}: not valid JSON ({error.msg})") from None
            yield DataRow(f"{path}:{line}", {}, f"not valid JSON ({error.msg.removesuffix(' at')})")
            position = text.find("\n", position) + 1 or len(text)
        else:
            yield _row(f"{path}:{line}", value)


def _wrapped_records(fields: Mapping[str, object]) -> list[object] | None:
    """The records of `{"data": [...]}` and its like."""
    for name in ("data", "rows", "records", "examples", "items", "prompts", "train"):
        if isinstance(records := fields.get(name), list):
            return records
    return None


def _row(origin: str, value: object) -> DataRow:
    if isinstance(value, dict):
        return DataRow(origin, value)
    if isinstance(value, str | list):
        return DataRow(origin, {"prompt": value})
    return DataRow(origin, {}, f"expected an object with a prompt, found {json.dumps(value)}")


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
