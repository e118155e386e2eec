"""`autotune stop`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="RUN_OR_STUDY", help="A run or study folder.")],
    trial: Annotated[
        int | None, typer.Option(help="In a study, stop this trial and let the rest go on.")
    ] = None,
) -> None:
    """End a run early, with its model chosen and saved; or pause a sweep, to be resumed."""
    from autotune.verbs.steer import stop

    print(stop(folder, trial))
