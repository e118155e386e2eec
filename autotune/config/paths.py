"""Paths in a config: absolute in memory, and relative to the file that they are written in."""

import glob
import os
from collections.abc import Callable
from pathlib import Path

from autotune.config import keys
from trainer.section import Is


def absolute(key: str, value: object, folder: Path) -> object:
    """Find a path from `folder`, or else from the working directory.

    What is in neither place stays as written: it is a hub name, or a later check reports it.
    """

    def find(text: str) -> str:
        places = (os.path.abspath(base / os.path.expanduser(text)) for base in (folder, Path()))
        found = (path for path in places if os.path.exists(path) or any(glob.iglob(path)))
        return next(found, text) if text else text

    return _each_path(key, value, find)


def relative(key: str, value: object, folder: Path) -> object:
    def shorten(text: str) -> str:
        return os.path.relpath(text, folder) if os.path.isabs(text) else text

    return _each_path(key, value, shorten)


def last_part(key: str, value: object) -> object:
    """What stays the same when the folder that refers to a path is moved."""

    def name(text: str) -> str:
        return os.path.basename(text) if text.startswith(("/", "../")) else text

    return _each_path(key, value, name)


def _each_path(key: str, value: object, change: Callable[[str], str]) -> object:
    if not keys.marked(key, Is.PATH, Is.CODE):
        return value
    if isinstance(value, list | tuple):
        return [_each_path(key, item, change) for item in value]
    if isinstance(value, Path):
        value = str(value)
    if not isinstance(value, str):
        return value
    file, colon, function = value.rpartition(":")
    if file.endswith(".py"):
        return change(file) + colon + function
    return value if keys.marked(key, Is.CODE) else change(value)
