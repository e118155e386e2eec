"""A log's text, as the reader of each format is given it."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

LONGEST_LINE = 1 << 20
"""Characters. The rest of a longer line is skipped."""


@dataclass
class LogText:
    path: Path
    head: str
    """The first chunk, by which a reader knows its format."""
    rest: Iterator[str]
    run: str | None
    """Which run to read, where the file holds several."""
    read_as_it_grows: bool = True
    """A reader clears this if its format is rewritten, or needs other files."""

    def lines(self) -> Iterator[str]:
        """Lines that end in `\\n`, however they ended in the file. A torn last one has no end."""
        line_ends, torn = io.IncrementalNewlineDecoder(None, translate=True), ""
        for chunk in chain([self.head], self.rest, [""]):
            *lines, torn = (torn[:LONGEST_LINE] + line_ends.decode(chunk, not chunk)).split("\n")
            yield from (line + "\n" for line in lines)
        if torn:
            yield torn
