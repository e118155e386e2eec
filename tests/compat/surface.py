"""Looks at whichever autotune is on the import path: a release, or today's."""

import inspect
import io
import sys
from contextlib import redirect_stdout
from unittest import mock

import typer

import autotune
from autotune.cli import main


def cli(*arguments, codes=(0,)):
    """What the command prints on standard output. It runs in this process, to share imports."""
    with (
        mock.patch.object(sys, "argv", ["autotune", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            main.main()
        except SystemExit as end:
            assert (end.code or 0) in codes, f"{arguments} exited with {end.code}"
    return printed.getvalue()


def commands(command=None, name="autotune"):
    """For each command, its flags by every spelling and its arguments by position."""
    command = command or typer.main.get_command(main._app())
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    found = {name: {}}
    for parameter in command.params:
        is_argument = parameter in arguments
        for spelling in [str(arguments.index(parameter))] if is_argument else parameter.opts:
            found[name][spelling] = {
                "required": parameter.required,
                "switch": getattr(parameter, "is_flag", False),
                "default": repr(parameter.default),
                "choices": list(parameter.type_descriptor.choices or ()),
            }
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= commands(subcommand, f"{name} {word}")
    return found


def api():
    """The parameters of each name in `__all__`, and of the public members of its classes."""
    found = {}
    for name in autotune.__all__:
        thing = getattr(autotune, name)
        found[name] = _parameters(thing)
        if inspect.isclass(thing):
            found |= {f"{name} < {base.__name__}": [] for base in _outside_bases(thing)}
            own = {k for c in thing.__mro__ if c not in _outside_bases(thing) for k in vars(c)}
            # TRL calls the hooks, and pydantic's attributes are its own affair.
            for member in (k for k in own if not k.startswith(("_", "on_", "model_"))):
                found[f"{name}.{member}"] = _parameters(getattr(thing, member))
    return found


def _outside_bases(kind):
    return [c for c in kind.__mro__ if not c.__module__.startswith(("autotune.", "trainer."))]


def _parameters(thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # a property, or an exception
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]
