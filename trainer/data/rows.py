"""A row as a file holds it, before its columns have a meaning."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DataRow:
    origin: str
    fields: Mapping[str, object]
    problem: str | None = None
    """Why the row could not be parsed. The caller decides whether that stops the reading."""
    as_written: Mapping[str, object] | None = None
    """The same under a table's own headings, where `fields` spells them another way."""
    padded: bool = False
    """Arrow gives each object the keys of all others in its column, with nulls for values."""


@dataclass(frozen=True, slots=True)
class Headings:
    """Tests of a cell's text, by which a table's header is found and its columns are read."""

    is_known: Callable[[str], bool]
    is_prompt: Callable[[str], bool]
    is_answer: Callable[[str], bool]
