"""`autotune data prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from trainer.data.config import DataConfig

_KEYS = ("val", "test", "prompt_column", "answer_column", "response_column", "bad_rows")
DataSettings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help=", ".join(f"data.{key}" for key in _KEYS) + "."),
]


def command(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A file, a folder or a Hugging Face data set.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder for the three files.")],
    settings: DataSettings = None,
    held_out: Annotated[
        int, typer.Option(min=1, help="Most prompts in each of val and test; 15% of all at most.")
    ] = 500,
) -> None:
    """Write train.parquet, val.parquet and test.parquet in verl's schema."""
    import shlex

    from trainer.data.parquet import write_splits
    from trainer.data.sources import read_splits
    from trainer.data.splits import split

    splits = split(read_splits(data_config(source, settings)), held_out)
    for notice in (*splits.notices, *write_splits(splits, out)):
        print(notice)
    sizes = (
        f"{len(splits.train)} training, {len(splits.val)} validation and {len(splits.test)} test"
    )
    print(f"Wrote {sizes} rows to {out}.")
    print(f"Use all three with {shlex.quote(f'data.train={out}')}")


def data_config(source: str, settings: list[str] | None) -> "DataConfig":
    from autotune.config.layers import parse_overrides
    from autotune.config.loading import load_run_config
    from trainer.errors import InputError

    given = {k.removeprefix("data."): v for k, v in parse_overrides(settings or ()).items()}
    if others := given.keys() - {*_KEYS}:
        raise InputError(f"`{min(others)}` is not one of data.{', data.'.join(_KEYS)}")
    return load_run_config({"data": {"train": source, **given}}).data
