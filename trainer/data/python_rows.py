"""Rows from Python become a file of JSON lines, whose name tells where they were given."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from trainer.cache import save_by_content
from trainer.data.files import SUFFIXES, suffix_of
from trainer.data.json_rows import value_row
from trainer.data.rows import DataRow
from trainer.errors import InputError

_REFUSED = {
    "datasets.DatasetDict": 'give one split, such as `data["train"]`',
    "datasets.IterableDatasetDict": "give `list(data[SPLIT].take(N))`",
    "datasets.IterableDataset": "a run must be able to read it again, so give `list(data.take(N))`",
}
_NAME = re.compile(r"[\w.~/*?:@\[\]-]+", re.ASCII)


def as_sources(value: Any, key: str) -> object:
    """`value`, with each table or list of rows in it replaced by the path of its file."""
    kinds = {f"{one.__module__.partition('.')[0]}.{one.__name__}" for one in type(value).__mro__}
    if value is None or isinstance(value, str | os.PathLike):
        return value
    if "datasets.Dataset" in kinds:
        return _saved(value, "Dataset", key)
    if "pandas.DataFrame" in kinds:
        if not value.columns.is_unique:
            twice = value.columns[value.columns.duplicated()][0]
            raise InputError(f"{key}: two columns are called `{twice}`")
        rows = value.astype(object).where(value.notna(), None).to_dict("records")
        return _saved(rows, "DataFrame", key)
    if hasattr(value, "tolist"):  # a Series or an array
        return _saved(value.tolist(), "list", key)
    if isinstance(value, list | tuple):
        # Not all, so that one mistyped path does not turn the others into prompts.
        if 2 * sum(map(_is_source, value)) < len(value):
            return _saved(value, "list", key)
        return [as_sources(one, f"{key}.{place}") for place, one in enumerate(value)]
    if isinstance(value, Mapping) and key == "data.val" and not kinds & _REFUSED.keys():
        return {name: as_sources(one, f"{key}.{name}") for name, one in value.items()}
    usual = "give a path, a datasets.Dataset, a pandas DataFrame or a list of rows"
    fix = next((_REFUSED[kind] for kind in kinds if kind in _REFUSED), usual)
    raise InputError(f"{key} cannot take the `{type(value).__name__}` that it was given; {fix}")


def python_rows(path: Path) -> Iterator[DataRow]:
    kind, _, key = path.stem.rpartition("_")[0].partition(".")
    with path.open("rb") as lines:
        for number, line in enumerate(lines):
            yield value_row(_place(kind, key, number), json.loads(line), padded=kind != "list")


def _is_source(item: object) -> bool:
    """Rather than a row. One bare word may be a data set on the hub, as it is in a YAML file."""
    if not isinstance(item, str):
        return hasattr(item, "shape") or isinstance(item, os.PathLike)
    return bool(_NAME.fullmatch(item)) or suffix_of(Path(item)) in SUFFIXES or os.path.exists(item)


def _saved(rows: Iterable[object], kind: str, key: str) -> str:
    lines = bytearray()
    for number, row in enumerate(rows):
        try:
            lines += to_json(row, fallback=lambda array: array.tolist()) + b"\n"
        except PydanticSerializationError as error:
            place = _place(kind, key, number)
            raise InputError(f"{place}: a row must hold only what JSON can ({error})") from None
    if not lines:
        raise InputError(f"{key}: holds no prompts")
    return str(save_by_content(re.sub(r"[^\w.-]", "_", f"{kind}.{key}"), ".jsonl", bytes(lines)))


def _place(kind: str, key: str, number: int) -> str:
    return f"{key}{'.iloc' * (kind == 'DataFrame')}[{number}]"
