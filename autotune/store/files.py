"""Writes that a crash cannot corrupt, and reads that accept what a crash leaves."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from autotune.process.redaction import file_mode
from autotune.store.run_records import FORMAT, Record
from trainer.errors import InputError

RecordT = TypeVar("RecordT", bound=Record)


@dataclass(frozen=True)
class Entry:
    """A name in a folder. As an attribute of the folder's class, it reads as a path."""

    name: str

    def __get__(self, folder: Any, _kind: object = None) -> Path:
        return Path(folder.path, self.name)


class Damaged(InputError):
    """A file of ours that can no longer be read."""


def write_atomic(path: Path, text: str | Iterable[str]) -> None:
    """`text` may come in pieces."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    mode, pieces = (file_mode(text), [text]) if isinstance(text, str) else (file_mode(), text)
    handle = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(handle)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def write_record(path: Path, record: Record) -> None:
    write_atomic(path, record.model_dump_json(indent=2) + "\n")


def read_record(path: Path, kind: type[RecordT]) -> RecordT | None:
    """The record in a JSON file, or `None` where there is no file."""
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and data.get("format", FORMAT) > FORMAT:
            raise InputError(
                f"{path} has format {data['format']}, and this release reads up to {FORMAT}; "
                "upgrade autotune"
            )
        return kind.model_validate(data)
    except FileNotFoundError:
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, TypeError) as error:
        raise Damaged(f"{path} is damaged: {error}") from error


def append_line(path: Path, line: str) -> None:
    with path.open("ab+") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                # A crash tore the last line. Left there, it would swallow this one.
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
        file.write(line.encode() + b"\n")


def read_lines(path: Path) -> Iterator[str]:
    """The whole lines of a file that may be missing, or still being written."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return
    yield from filter(str.strip, data.decode(errors="replace").split("\n")[:-1])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    write_atomic(path, "".join(f"{line}\n" for line in lines))
