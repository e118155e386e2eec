"""The entry point: finds the subcommand, and turns errors and signals into exit codes."""

import importlib.util
import sys

import typer

# Each module is imported at every start, so it keeps its heavy imports inside its function.
COMMANDS = ("init", "sweep", "train", "status", "report", "ui", "export", "doctor")
GROUPS = {
    "data": ("prepare", "Prepare data for training."),
    "reward": ("train", "Fit reward models."),
}


def main() -> None:
    from trainer.errors import InputError

    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(lambda: None)
    for name in (*COMMANDS, *GROUPS):
        if importlib.util.find_spec(f"autotune.cli.{name}") is None:
            continue
        command = importlib.import_module(f"autotune.cli.{name}").command
        if name in GROUPS:
            group = typer.Typer(no_args_is_help=True, help=GROUPS[name][1])
            group.command(GROUPS[name][0])(command)
            app.add_typer(group, name=name)
        else:
            app.command(name)(command)
    try:
        app()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
