"""Reads examples from wherever `data.train`, `data.val` and `data.test` point."""

import glob
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trainer.cache import is_from_python
from trainer.data.columns import Headings, to_example
from trainer.data.compact import Examples
from trainer.data.config import DataConfig, Sources
from trainer.data.dialogues import BadRow
from trainer.data.examples import Example
from trainer.data.files import SUFFIXES, WORKBOOKS, read_rows, suffix_of
from trainer.data.hub import check_on_hub, first_line, is_hub_name
from trainer.data.hub_data import is_cached, read_dataset
from trainer.data.python_rows import python_rows
from trainer.data.rows import DataRow
from trainer.data.splits import Splits
from trainer.data.text import Notify
from trainer.errors import InputError
from trainer.progress import tracked

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid", "dev"),
    "test": ("test", "testing"),
}


def listed(sources: Sources | Mapping[str, str] | None) -> tuple[str, ...]:
    if isinstance(sources, Mapping):
        return tuple(sources.values())
    return (sources,) if isinstance(sources, str) else sources or ()


def files_of(
    source: str, key: str, notify: Notify = lambda _: None
) -> dict[str, list[Path]] | None:
    """The files of a path or pattern by split, or `None` for a data set on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder_files(path, key, notify)
    if path.exists():
        return {"train": [path]}
    if matches := sorted(glob.glob(str(path))):
        return {"train": [Path(match) for match in matches]}
    name = re.split("[:@]", source)[0]
    if is_hub_name(name) and suffix_of(path) not in SUFFIXES:
        if not is_cached(name):
            check_on_hub(name, "dataset", key)
        return None
    raise InputError(f"{key}: {path} does not exist")


def read_splits(config: DataConfig, fallback: Splits | None = None) -> Splits:
    """Everything that `config` names. `fallback` stands in when it names no training data."""
    whole = read_sources(config.train, "data.train", config) if fallback is None else fallback
    notices = list(whole.notices)
    val = _read_held_out(config.val, "val", config, notices) if config.val else whole.val
    test = _read_held_out(config.test, "test", config, notices) if config.test else whole.test
    return Splits(whole.train, val, test, tuple(notices))


def read_sources(sources: Sources | None, key: str, config: DataConfig) -> Splits:
    """A file is all `train`; a folder or a data set may bring its own held-out sets."""
    found: dict[str, list[Examples]] = {split: [] for split in _SPLIT_NAMES}
    notices: list[str] = []
    for source in listed(sources):
        for split, name, rows in _parts(source, key, config, notices.append):
            found[split].append(Examples(_examples(rows, name, config, notices.append)))
    train, val, test = (Examples.of(*parts) for parts in found.values())
    return Splits(train, val, test, tuple(notices))


def _read_held_out(
    sources: Sources | Mapping[str, str], split: str, config: DataConfig, notices: list[str]
) -> Examples:
    named = sources if isinstance(sources, Mapping) else _set_names(listed(sources))
    parts = []
    for name, source in named.items():
        found = read_sources(source, f"data.{split}", config)
        notices += found.notices
        rows = getattr(found, split) or found.val or found.test or found.train
        parts.append(Examples(replace(one, held_out_set=name) for one in rows) if name else rows)
    return Examples.of(*parts)


def _set_names(sources: Sequence[str]) -> dict[str, str]:
    """Each source under the shortest part of its path that tells them all apart."""
    if len(sources) == 1:
        return {"": sources[0]}
    stems = [re.split(r"\.(?=[a-z])|[*?]", Path(one).name)[0] for one in sources]
    folders = [Path(one).parent.name for one in sources]
    both = [f"{folder}_{stem}" for folder, stem in zip(folders, stems, strict=True)]
    numbered = [f"{stem}_{number}" for number, stem in enumerate(stems, 1)]
    for spellings in (stems, folders, both, numbered):
        names = [re.sub(r"[^\w.-]+", "_", one).strip("_") for one in spellings]
        if len({*names} - {""}) == len(sources):
            break
    return dict(zip(names, sources, strict=True))


def group_responses(examples: Iterable[Example]) -> list[Example]:
    """Join rows that each hold one response to the same prompt. Pairs stay as they were judged."""
    groups: dict[object, list[Example]] = {}
    for number, example in enumerate(examples):
        key = (example.messages, example.tools) if len(example.stored) == 1 else number
        groups.setdefault(key, []).append(example)
    return [
        replace(group[0], stored=tuple(response for one in group for response in one.stored))
        for group in groups.values()
    ]


def _parts(
    source: str, key: str, config: DataConfig, notify: Notify
) -> Iterator[tuple[str, str, Iterable[DataRow]]]:
    files = files_of(source, key, notify)
    if files is None:
        yield from read_dataset(source, key, _SPLIT_NAMES)
        return
    for split, paths in files.items():
        for path in paths:
            if is_from_python(path):
                yield split, key, python_rows(path)
            else:
                yield split, str(path), read_rows(path, Headings(config), notify)


def _folder_files(folder: Path, key: str, notify: Notify) -> dict[str, list[Path]]:
    """`train.csv`, `train2.csv` and `train (1).csv` all count; `trainer_state.json` does not."""
    splits = {name: split for split, names in _SPLIT_NAMES.items() for name in names}
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
    exported = {path.stem for path in entries if suffix_of(path) in {*SUFFIXES} - {*WORKBOOKS}}
    found: dict[str, list[Path]] = {split: [] for split in _SPLIT_NAMES}
    skipped = []
    for path in entries:
        split = splits.get(re.split(r"[^a-z]", path.name.lower())[0])
        readable = suffix_of(path) in SUFFIXES and not path.is_dir()
        # A workbook beside its own export holds the same rows.
        if split and readable and not (suffix_of(path) in WORKBOOKS and path.stem in exported):
            found[split].append(path)
        elif split or readable:
            skipped.append(path)
    if not found["train"]:
        raise InputError(f"{key}: {folder} is a folder with no file such as train.parquet in it")
    if len(found["train"]) > 1:
        notify(f"Read {len(found['train'])} training files in {folder}: {_few(found['train'])}.")
    if skipped:
        notify(f"Did not read {_few(skipped)} in {folder}; list a file in {key} to use it.")
    return found


def _few(paths: Sequence[Path]) -> str:
    return textwrap.shorten(", ".join(f"`{path.name}`" for path in paths), 200)


def _examples(
    rows: Iterable[DataRow], name: str, config: DataConfig, notify: Notify
) -> Iterator[Example]:
    first_bad, bad, total = "", 0, 0
    for row in tracked(rows, f"Reading {name}", "rows"):
        total += 1
        try:
            yield to_example(row, config)
        except BadRow as error:
            first_bad, bad = first_bad or f"{row.origin}: {first_line(error)}", bad + 1
    count = f"{bad} of {total} rows"
    if bad == total:
        raise InputError(first_bad or f"{name}: holds no prompts")
    if bad and config.bad_rows == "error":
        raise InputError(
            f"{first_bad} ({count} cannot be used; data.bad_rows=skip leaves them out)"
        )
    if bad:
        notify(f"Left out {count} that cannot be used (first: {first_bad}).")
