"""The entry point: finds the subcommand, and turns errors and signals into exit codes."""

import importlib.util
import os
import sys
import traceback
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from autotune.process.telemetry import switch_off_telemetry

# Each module is imported at every start, so it keeps its heavy imports inside its function.
_COMMANDS = (
    "init",
    "plan",
    "sweep",
    "train",
    "eval",
    "set",
    "stop",
    "status",
    "report",
    "ui",
    "export",
    "doctor",
)
_GROUPS = {
    "data": ("prepare", "Prepare data for training."),
    "reward": ("train", "Fit reward models."),
}


def main() -> None:
    _check_trainer_is_ours()
    from trainer.child import collect_seldom
    from trainer.errors import InputError
    from trainer.progress import show_on_stderr

    collect_seldom()
    switch_off_telemetry()
    show_on_stderr()
    try:
        _app()()
    except InputError as error:
        _fail(str(error), 2)
    except Exception as error:
        if "AUTOTUNE_DEBUG" in os.environ and not isinstance(error, OSError):
            _fail(traceback.format_exc().strip(), 1)
        hint = "" if isinstance(error, OSError) else "\nAUTOTUNE_DEBUG=1 shows the traceback."
        _fail(traceback.format_exception_only(error)[-1].strip() + hint, 1)


def _app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in (*_COMMANDS, *_GROUPS):
        command = importlib.import_module(f"autotune.cli.{name}").command
        if name in _GROUPS:
            subcommand, summary = _GROUPS[name]
            group = typer.Typer(no_args_is_help=True, help=summary)
            group.command(subcommand)(command)
            app.add_typer(group, name=name)
        else:
            app.command(name)(command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("rlhf-autotune"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Find PPO and GRPO hyperparameters that learn, and keep a run alive when they are wrong."""


def _check_trainer_is_ours() -> None:
    """Coqui's `trainer` distribution, or a script named trainer.py, has the same import name."""
    spec = importlib.util.find_spec("trainer")
    ours = Path(__file__).parents[2] / "trainer" / "__init__.py"
    origin = Path(spec.origin) if spec and spec.origin else None
    if origin is None or not origin.samefile(ours) or b"PPO and GRPO" not in origin.read_bytes():
        _fail(
            f"another `trainer` module ({origin or 'on the import path'}) hides autotune's own; "
            "take it off the path, or install autotune in an environment without it",
            2,
        )


def _fail(message: str, code: int) -> NoReturn:
    from autotune.process.redaction import hide

    print(f"error: {hide(message)}", file=sys.stderr)
    sys.exit(code)
