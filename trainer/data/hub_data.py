"""Data sets on the Hugging Face hub, named as `name[:subset][@split]`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.data.hub import first_line
from trainer.data.rows import DataRow
from trainer.errors import InputError


def read_dataset(
    source: str, key: str, split_names: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, str, Iterable[DataRow]]]:
    """Our name for each split, its name for messages, and its rows. A named split is `train`."""
    import datasets

    full_name, _, wanted = source.partition("@")
    name, _, subset = full_name.partition(":")
    datasets.disable_progress_bars()
    try:
        loaded = datasets.load_dataset(name, subset or None)
    except Exception as error:  # It raises a dozen types, for the network, the name and the files.
        hint = "" if subset else f"; a subset is named as `{name}:SUBSET`"
        cause = " ".join(str(error).split())[:300] or first_line(error)
        raise InputError(f"{key}: `{source}` could not be loaded: {cause}{hint}") from None
    picked = {
        ours: next((theirs for theirs in names if theirs in loaded), None)
        for ours, names in ({"train": [wanted]} if wanted else split_names).items()
    }
    if not picked["train"]:
        if wanted or len(loaded) > 1:
            choices = ", ".join(f"`{full_name}@{split}`" for split in loaded)
            raise InputError(
                f"{key}: `{full_name}` has no `{wanted or 'train'}` split; use {choices}"
            )
        picked = {"train": next(iter(loaded))}
    for ours, theirs in picked.items():
        if theirs:
            label = f"{full_name}@{theirs}"
            yield ours, label, _rows(loaded[theirs].with_format("arrow").iter(1024), label)


def _rows(tables: Iterable[Any], label: str) -> Iterator[DataRow]:
    records = (record for table in tables for record in table.to_pylist())
    return (DataRow(f"{label}, row {n}", one, padded=True) for n, one in enumerate(records, 1))


def is_cached(name: str) -> bool:
    """Whether `datasets` has it on disk, found without the seconds that importing it takes."""
    from huggingface_hub import constants

    cache = Path(os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME) / "datasets")
    # The library respells names in snake case for its folders.
    wanted = "".join(filter(str.isalnum, name.lower()))
    return cache.is_dir() and any(
        "".join(filter(str.isalnum, folder.name.lower())) == wanted for folder in cache.iterdir()
    )
