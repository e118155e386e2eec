"""`autotune report`: one HTML file for a study or a run."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="STUDY_OR_RUN", help="A study or run folder.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="The file to write.", show_default="reports/NAME.html"),
    ] = None,
) -> None:
    """Write an HTML report that works offline, for a finished or a running folder."""
    from autotune.report.html import write_report
    from autotune.store.study_folder import open_folder

    print(
        write_report(open_folder(folder), out or Path("reports", f"{folder.resolve().name}.html"))
    )
