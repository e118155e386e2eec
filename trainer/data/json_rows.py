"""Streams the values of a JSON list, of JSON lines, or of any run of JSON values."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.data.rows import DataRow
from trainer.errors import InputError

_CHUNK_CHARS = 2**20
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "prompts", "train")


def json_rows(path: Path, head: str, read: Callable[[int], str]) -> Iterator[DataRow]:
    """`head` is what has been read already. An object around a list is held in memory whole."""
    text = _Window(head + read(_CHUNK_CHARS), read)
    listed = text.peek() == "[" and not re.match(r"\s*\[.*\][ \t]*\n\s*\[", text.held)
    text.position += listed
    rows = _values(path, text, listed)
    first = next(rows, None)
    if first and not listed and not text.peek():
        for name in _WRAPPERS:
            if isinstance(records := first.fields.get(name), list):
                yield from (_row(f"{path}, item {n}", one) for n, one in enumerate(records, 1))
                return
    if first:
        yield first
        yield from rows


class _Window:
    """The part of a file that is in memory, and the place in it."""

    def __init__(self, held: str, read: Callable[[int], str]) -> None:
        self.held, self.position = held, 0
        self._read, self._line, self._counted = read, 1, 0

    def line(self) -> int:
        self._line += self.held.count("\n", self._counted, self.position)
        self._counted = self.position
        return self._line

    def extend(self) -> bool:
        """Drop what is done with, and at least double the rest. False at the end of the file."""
        if more := self._read(max(_CHUNK_CHARS, len(self.held) - self.position)):
            self.line()
            # One character stays, to tell whether a value opens its line.
            start = max(self.position - 1, 0)
            self.held = self.held[start:] + more
            self.position = self._counted = self.position - start
        return bool(more)

    def peek(self) -> str:
        """Move to the next value, and give its first character; nothing at the end."""
        while True:
            if separators := _SEPARATORS.match(self.held, self.position):
                self.position = separators.end()
            if self.position < len(self.held) or not self.extend():
                return self.held[self.position : self.position + 1]


def _values(path: Path, text: _Window, listed: bool) -> Iterator[DataRow]:
    decoder = json.JSONDecoder()
    while first := text.peek():
        if listed and first == "]":
            text.position += 1
            listed = False
            continue
        line, start = text.line(), text.position
        try:
            value, text.position = decoder.raw_decode(text.held, start)
        except RecursionError:
            raise InputError(f"{path}:{line}: the JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            on_last_line = text.held.find("\n", error.pos) < 0
            if on_last_line and text.extend():
                continue
            if on_last_line and listed and not text.held.rstrip().endswith("]"):
                break
            if (start and text.held[start - 1] != "\n") or text.held.startswith("{\n", start):
                # Inside an indented document there is no safe place to go on from.
                line += text.held.count("\n", start, error.pos)
                raise InputError(f"{path}:{line}: not valid JSON ({error.msg})") from None
            yield DataRow(f"{path}:{line}", {}, f"not valid JSON ({error.msg.removesuffix(' at')})")
            text.position = text.held.find("\n", start) + 1 or len(text.held)
        else:
            yield _row(f"{path}:{line}", value)
    if listed:
        raise InputError(f"{path}: the list that opens the file never closes; is it cut short?")


def _row(origin: str, value: object) -> DataRow:
    if isinstance(value, dict):
        return DataRow(origin, value)
    if isinstance(value, str | list):
        return DataRow(origin, {"prompt": value})
    return DataRow(origin, {}, f"expected an object with a prompt, found {json.dumps(value)}")
