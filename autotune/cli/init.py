"""`autotune init`: a search space to start from."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from autotune.config.shipped import shipped_spaces

_SPACE = Path("search_space.yaml")


def command(
    name: Annotated[
        str | None,
        typer.Argument(help=f"One of {', '.join(shipped_spaces())}; quickstart if unset."),
    ] = None,
    script: Annotated[
        Path | None,
        typer.Option("--from", help="A verl launch script. It is read, and never run."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY", help="A setting of the script to train without; may be repeated."
        ),
    ] = None,
) -> None:
    """Write ./search_space.yaml, from a shipped space or from a verl launch script."""
    from autotune.outside.verl.starting_space import space_from_script
    from trainer.errors import InputError

    if name and script:
        raise InputError("give a shipped space's name or --from, not both")
    notes: list[str] = []
    if script:
        text, notes = space_from_script(script, ignore or ())
    elif shipped := shipped_spaces().get((name or "quickstart").removesuffix(".yaml")):
        text = shipped.read_text(encoding="utf-8")
    else:
        hint = f"; for a launch script, use --from {name}" if Path(str(name)).is_file() else ""
        raise InputError(f"`{name}` is not among {', '.join(shipped_spaces())}{hint}")
    try:
        with _SPACE.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{_SPACE} already exists; move it away first") from None
    except OSError as error:
        raise InputError(f"cannot write {_SPACE}: {error.strerror}") from error
    for note in notes:
        print(note, file=sys.stderr)
    print(f"Wrote {_SPACE}. Check it with: autotune sweep {_SPACE} --dry-run")
