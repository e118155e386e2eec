"""`autotune status`: where a study or a run stands."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="STUDY_OR_RUN", help="A study or run folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every trial.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, a row a trial.")] = False,
) -> None:
    """Show a study's trials and its answer so far, or how a run stands."""
    from autotune.report.csv_table import status_csv
    from autotune.report.summary import print_summary, status_json
    from autotune.store.study_folder import open_folder
    from trainer.errors import InputError

    if as_json and as_csv:
        raise InputError("give --json or --csv, not both")
    if as_csv:
        print(status_csv(open_folder(folder)), end="")
    elif as_json:
        print(status_json(open_folder(folder)))
    else:
        print_summary(open_folder(folder))
