"""Delimited text as spreadsheets save it: any usual delimiter, titles above the header, gaps."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, product

from trainer.errors import InputError

_DELIMITERS = ",;\t|"
_SNIFFED_LINES = 200
_MAX_TITLE_ROWS = 30
_MAX_CELL_CHARS = 2**24
_COMMA_DECIMAL = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Table:
    header: tuple[str, ...]
    """As written, without the space around each name."""
    header_line: int
    delimiter: str
    rows: Iterator[tuple[int, list[str]]]
    """Line number and cells, streamed. Blank rows and repeats of the header are left out."""


def column_name(written: str) -> str:
    """One spelling for `Ground Truth`, `ground-truth`, `groundTruth` and `GROUND_TRUTH`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", written.replace("\ufeff", "")).casefold()
    return "_".join(re.findall(r"[^\s_-]+", words))


def read_table(
    lines: Iterable[str],
    name: str,
    is_known: Callable[[str], bool],
    is_key: Callable[[str], bool] = lambda _: False,
    delimiters: str = _DELIMITERS,
) -> Table:
    """Find the delimiter and the header, below any title rows.

    The header is the first row that has a cell which `is_key` accepts, and that suits the rows
    below. Without one, it is the row with most cells that `is_known` accepts; or else the first of
    the widest rows, for the caller to refuse.
    """
    # The header gives the delimiter. Of 8 small files with titles or one column, csv.Sniffer got 6
    # wrong; CleverCSV cuts a lone column of prompts at its semicolons.
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARS))
    rest = iter(lines)
    head = list(islice(rest, _SNIFFED_LINES))

    def rank(candidate: tuple[int, str]) -> tuple[int, ...]:
        number, delimiter = candidate
        cells = [cell.strip() for cell in _cells(head[number - 1], delimiter)]
        known, filled = sum(map(is_known, cells)), sum(map(bool, cells))
        if not any(map(is_key, cells)) or (len(cells) == 1 and delimiter != ","):
            return (False, known, filled, -number)
        in_a_cell = "".join(head[: number - 1]).count('"') % 2
        # `Prompt,version 2` with a gap under it is a title.
        apart = known < filled and not any(_filled(head[number : number + 1]))
        fits = _fits(cells, head[number:], delimiter)
        return (True, fits, not in_a_cell, filled > 1, not apart, -number, known, len(cells))

    candidates = list(product(islice(_filled(head), _MAX_TITLE_ROWS), delimiters))
    if not candidates:
        raise InputError(f"{name}: the file is empty")
    # `max` keeps the first of equals, so a lone column is read with commas.
    header_line, delimiter = max(candidates, key=rank)
    header = tuple(cell.strip() for cell in _cells(head[header_line - 1], delimiter))
    body = chain(head[header_line:], rest)
    return Table(header, header_line, delimiter, _rows(body, name, header, header_line, delimiter))


def parse_number(cell: str) -> float:
    """Read `1e-5`, `−0.5` or `0,5`. Raises ValueError otherwise, and for the ambiguous `1,234`."""
    text = cell.strip().replace("−", "-")
    if _COMMA_DECIMAL.fullmatch(text) and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        text = text.replace(",", ".")
    return float(text)


def _filled(lines: list[str]) -> Iterator[int]:
    for number, line in enumerate(lines, 1):
        if line.strip(_DELIMITERS + ' "\n') and not line.startswith("sep="):
            yield number


def _fits(header: list[str], below: list[str], delimiter: str) -> bool:
    """Whether half of the rows have a cell under each heading, and none beyond."""
    width = max(place for place, cell in enumerate(header, 1) if cell)
    rows = csv.reader(below, delimiter=delimiter, skipinitialspace=True)
    fit = [len(row) >= width and not "".join(row[width:]).strip() for row in rows if any(row)]
    return bool(fit) and 2 * sum(fit) >= len(fit)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _rows(
    body: Iterable[str], name: str, header: tuple[str, ...], header_line: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    # Strict, or one stray quote would swallow the rest of the file into a single cell.
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            stripped = tuple(cell.strip() for cell in cells)
            if any(stripped) and stripped != header:
                yield line, cells
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        fix = 'put the whole cell in quotes, and write each quote inside it as ""'
        raise InputError(f"{name}:{line}: broken quoting ({error}); {fix}") from None
