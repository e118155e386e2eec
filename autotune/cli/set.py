"""`autotune set`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="RUN_OR_STUDY", help="A run or study folder.")],
    overrides: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="The new values.")],
    trial: Annotated[int | None, typer.Option(help="In a study, the trial to change.")] = None,
) -> None:
    """Change the learning rate or another knob of a live run."""
    from autotune.verbs.steer import set_knobs

    print(set_knobs(folder, trial, overrides))
