"""`autotune ui`: MLflow's UI for a study, on loopback."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="STUDY", help="A study or run folder.")],
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The port to use.", show_default="5000, or a free one"),
    ] = None,
) -> None:
    """Bring the MLflow mirror up to date with the folder, and serve its UI until Ctrl-C."""
    from autotune.report.mirrors.ui import serve
    from autotune.store.study_folder import open_folder

    raise typer.Exit(serve(open_folder(folder), port))
