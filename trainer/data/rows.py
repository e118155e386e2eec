"""A row as a file holds it, before its columns have a meaning."""

from collections.abc import Mapping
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
