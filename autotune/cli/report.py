"""`autotune report`: one HTML file for a study or a run, or for several side by side."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[
        list[Path],
        typer.Argument(
            metavar="STUDY_OR_RUN...", help="A study or run folder. Several are put side by side."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="The file to write.", show_default="reports/NAME.html"),
    ] = None,
) -> None:
    """Write an HTML report that works offline, for a finished or a running folder."""
    from autotune.report.html import write_comparison, write_report
    from autotune.store.study_folder import open_folder

    # Optuna's importances would take two seconds to import this, for a method that we do not use.
    sys.modules.setdefault("sklearn.ensemble", None)  # type: ignore[arg-type]
    distinct = {path.resolve(): path for path in folder}
    opened = [open_folder(path) for path in distinct.values()]
    out = out or Path("reports", "-vs-".join(path.name for path in list(distinct)[:3]) + ".html")
    print(write_comparison(opened, out) if opened[1:] else write_report(opened[0], out), flush=True)
    print("That is the report. Open it in a browser; it needs no network.", file=sys.stderr)
