"""`autotune export`: take a result elsewhere."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def command(
    folder: Annotated[Path, typer.Argument(metavar="STUDY_OR_RUN", help="A study or run folder.")],
    to: Annotated[
        Literal["autotune", "verl", "trl", "model"],
        typer.Option(help="A config that repeats it, settings for another trainer, or weights."),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="A file, or a folder for a model; else standard output."),
    ] = None,
) -> None:
    """Export a study's winner, or a run. Notes and warnings go to standard error."""
    import sys

    from autotune.process.redaction import hide
    from autotune.verbs import exporting

    text, notes = exporting.export(folder, to, out)
    print(text, end="")
    for note in notes:
        print(hide(note), file=sys.stderr)
