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
    from pydantic import ValidationError

    from trainer.data.config import DataConfig
    from trainer.errors import InputError

    values = {"train": source}
    for setting in settings or ():
        key, equals, value = setting.removeprefix("data.").partition("=")
        if not equals or key not in _KEYS:
            known = ", ".join(f"data.{key}" for key in _KEYS)
            raise InputError(f"`{setting}` is not KEY=VALUE with one of {known}")
        values[key] = value
    try:
        return DataConfig.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"data.{first['loc'][0]}: {first['msg']}") from None
