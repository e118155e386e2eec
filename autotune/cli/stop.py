"""`autotune stop`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="RUN_OR_STUDY", help="A run or study folder.")],
    trial: Annotated[int | None, typer.Option(help="In a study, the trial to stop.")] = None,
) -> None:
    """End a live run early. It still chooses, tests and saves its model."""
    from autotune.steer import stop

    print(stop(folder, trial))
