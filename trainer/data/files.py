"""Reads the rows of a data file of any kind, each with its place in the file."""

import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from trainer.data.columns import Headings
from trainer.data.hub import first_line
from trainer.data.json_rows import json_rows
from trainer.data.rows import DataRow
from trainer.data.table_rows import csv_rows, workbook_rows
from trainer.data.text import Notify, open_bytes, open_text
from trainer.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_PARQUET, _JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
_TABLES, _TEXT = (".csv", ".tsv"), (".txt", ".text")
SUFFIXES = (*_PARQUET, *_JSON, *_TABLES, *_TEXT, *WORKBOOKS)
_HEAD_CHARS = 65536
_PARQUET_BATCH_ROWS = 1024


def suffix_of(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())).suffix


def read_rows(path: Path, headings: Headings, notify: Notify) -> Iterator[DataRow]:
    suffix = suffix_of(path)
    with open_bytes(path) as binary:
        start = binary.peek()
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: this is a Git LFS pointer, not the data; run `git lfs pull`")
    if suffix in _PARQUET or start.startswith(b"PAR1"):
        return _parquet_rows(path)
    if suffix in WORKBOOKS:
        return workbook_rows(path, headings, notify)
    return _text_file_rows(path, headings, notify)


def _text_file_rows(path: Path, headings: Headings, notify: Notify) -> Iterator[DataRow]:
    suffix = suffix_of(path)
    with open_text(path, notify=notify) as stream:
        head = stream.read(_HEAD_CHARS)
        first = head.lstrip().partition("\n")[0]
        lines = chain(io.StringIO(head + stream.readline()), stream)
        if suffix in _JSON or (suffix not in _TABLES and re.match(r'\{\s*"|\[\s*(\{|$)', first)):
            yield from json_rows(path, lines)
        # Spreadsheets save "Unicode text" as .txt, with tabs.
        elif suffix in _TABLES or (
            "\t" in first and any(map(headings.is_known, first.split("\t")))
        ):
            yield from csv_rows(path, lines, headings, notify)
        elif suffix in _TEXT:
            for number, line in enumerate(lines, 1):
                if text := line.replace("\ufeff", "").strip():
                    yield DataRow(f"{path}:{number}", {"prompt": text})
        else:
            raise InputError(f"{path}: unknown kind of file; use one of {', '.join(SUFFIXES)}")


def _parquet_rows(path: Path) -> Iterator[DataRow]:
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as file, open_bytes(path) as unpacked:
        # Parquet is read from its end, which a compressed stream cannot jump to.
        source = file if file.read(4) == b"PAR1" else io.BytesIO(unpacked.read())
        try:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
            for number, record in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield DataRow(f"{path}, row {number}", record, padded=True)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{path}: not a readable Parquet file ({first_line(error)})") from None
