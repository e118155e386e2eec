"""Send what libraries print to a log file, while our own lines still reach the terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from rich.console import Console

from autotune.process.environment import variables
from autotune.process.redaction import file_mode, hide
from autotune.report.text import printable

_BAR_SWITCHES = ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS")
_consoles: list[Console] = []


def terminal() -> Console:
    """The user's terminal, inside `log_to` and outside it."""
    if not _consoles:
        return _console(sys.stdout)
    console = _consoles[-1]
    # Rich asks the standard streams for their size, but those now lead to the log file.
    with suppress(OSError, ValueError):
        columns, lines = os.get_terminal_size(console.file.fileno())
        if columns and lines:
            console.size = columns, lines
    return console


def say(text: str) -> None:
    """Print a line for the user. A closed pipe or a lost terminal does not stop a run."""
    console, text = terminal(), hide(text)
    with suppress(OSError, ValueError):
        if console.is_terminal:
            console.print(printable(text))
        else:
            print(printable(text), file=console.file, flush=True)


@contextmanager
def log_to(path: Path) -> Iterator[None]:
    """Append this process's output, and its children's, to `path`.

    The file descriptors are switched, because Ray and torch also print from C++.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(file_mode())
    if logging := sys.modules.get("transformers.utils.logging"):
        logging.disable_progress_bar()
    # transformers reads the hub's switch on import, here and in every child process.
    no_bars = variables({name: os.environ.get(name, "1") for name in _BAR_SWITCHES})
    with no_bars, path.open("ab") as log, ExitStack() as stack:
        if not _consoles:
            stream: TextIO = sys.stdout
            # A notebook's stream does not go through the descriptors, so it keeps working.
            if stream is sys.__stdout__:
                stream = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
                stack.callback(_close, stream)
            _consoles.append(_console(stream))
            stack.callback(_consoles.pop)
        for descriptor in (1, 2):
            stack.callback(os.close, original := os.dup(descriptor))
            stack.callback(_redirect, descriptor, original)
            _redirect(descriptor, log.fileno())
        yield


def _console(file: TextIO) -> Console:
    # Users' text passes through, so nothing in a string may be read as markup.
    return Console(file=file, markup=False, emoji=False, highlight=False)


def _close(stream: TextIO) -> None:
    with suppress(OSError):
        stream.close()


def _redirect(descriptor: int, target: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os.dup2(target, descriptor)
