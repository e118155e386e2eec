"""Reads examples from wherever `data.train`, `data.val` and `data.test` point."""

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainer.data.columns import is_known, to_example
from trainer.data.config import DataConfig, Sources
from trainer.data.dialogues import BadRow
from trainer.data.examples import Example
from trainer.data.files import SUFFIXES, DataRow, read_rows, suffix_of
from trainer.data.hub import first_line, is_hub_name
from trainer.data.hub_data import check_dataset, read_dataset
from trainer.data.splits import ExampleT, Splits
from trainer.data.text import Notify
from trainer.errors import InputError

_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("val", "validation", "valid", "dev"),
    "test": ("test",),
}


def listed(sources: Sources | None) -> tuple[str, ...]:
    return (sources,) if isinstance(sources, str) else sources or ()


def files_of(source: str, key: str) -> dict[str, list[Path]] | None:
    """The files of a path or pattern by split, or `None` for a data set on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder_files(path, key)
    if path.exists():
        return {"train": [path]}
    if matches := sorted(glob.glob(str(path))):
        return {"train": [Path(match) for match in matches]}
    name = re.split("[:@]", source)[0]
    if is_hub_name(name) and suffix_of(path) not in SUFFIXES:
        check_dataset(name, key)
        return None
    raise InputError(f"{key}: {path} does not exist")


def read_splits(config: DataConfig, fallback: Splits[Example] | None = None) -> Splits[Example]:
    """Everything that `config` names. `fallback` stands in when it names no training data."""
    whole = read_sources(config.train, "data.train", config) if fallback is None else fallback
    notices = list(whole.notices)
    held = {"val": whole.val, "test": whole.test}
    for split, sources in (("val", config.val), ("test", config.test)):
        if sources:
            found = read_sources(sources, f"data.{split}", config)
            held[split] = getattr(found, split) or found.val or found.test or found.train
            notices += found.notices
    return Splits(whole.train, held["val"], held["test"], tuple(notices))


def read_sources(sources: Sources | None, key: str, config: DataConfig) -> Splits[Example]:
    """A file is all `train`; a folder or a data set may bring its own held-out sets."""
    found: dict[str, list[Example]] = {split: [] for split in _SPLIT_NAMES}
    notices: list[str] = []
    for source in listed(sources):
        for split, name, rows in _parts(source, key, config, notices.append):
            examples, skipped = _examples(rows, name, config)
            found[split] += examples
            notices += skipped
    return Splits(tuple(found["train"]), tuple(found["val"]), tuple(found["test"]), tuple(notices))


def group_responses(examples: Sequence[ExampleT]) -> list[ExampleT]:
    """Join rows that each hold one response to the same prompt. Pairs stay as they were judged."""
    groups: dict[object, list[ExampleT]] = {}
    for number, example in enumerate(examples):
        groups.setdefault(example.messages if len(example.stored) == 1 else number, []).append(
            example
        )
    return [
        replace(group[0], stored=tuple(response for one in group for response in one.stored))
        for group in groups.values()
    ]


def _parts(
    source: str, key: str, config: DataConfig, notify: Notify
) -> Iterator[tuple[str, str, Iterable[DataRow]]]:
    files = files_of(source, key)
    if files is None:
        yield from read_dataset(source, key, _SPLIT_NAMES)
        return
    for split, paths in files.items():
        for path in paths:
            yield split, str(path), read_rows(path, partial(is_known, config=config), notify)


def _folder_files(folder: Path, key: str) -> dict[str, list[Path]]:
    files = sorted(path for path in folder.iterdir() if suffix_of(path) in SUFFIXES)
    found = {
        split: [path for path in files if re.split(r"[-_.]", path.name.lower())[0] in names]
        for split, names in _SPLIT_NAMES.items()
    }
    if not found["train"]:
        raise InputError(f"{key}: {folder} is a folder with no file such as train.parquet in it")
    return found


def _examples(
    rows: Iterable[DataRow], name: str, config: DataConfig
) -> tuple[list[Example], list[str]]:
    examples, bad = [], []
    for row in rows:
        try:
            examples.append(to_example(row, config))
        except BadRow as error:
            bad.append(f"{row.origin}: {first_line(error)}")
    if not examples:
        raise InputError(bad[0] if bad else f"{name}: holds no prompts")
    if not bad:
        return examples, []
    count = f"{len(bad)} of {len(bad) + len(examples)} rows"
    if config.bad_rows == "error":
        raise InputError(f"{bad[0]} ({count} cannot be used; data.bad_rows=skip leaves them out)")
    return examples, [f"Left out {count} that cannot be used (first: {bad[0]})."]
