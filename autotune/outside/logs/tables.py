"""CSV files: a W&B export, or a home-made loop's, with a column a metric or a row a value."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

from autotune.outside.logs.key_table import key_words, meaning
from autotune.outside.logs.log_format import GROUPED, LogRow, LogText, by_step, number
from autotune.outside.logs.records import Recorder
from trainer.data.tables import Table, read_table
from trainer.errors import InputError
from trainer.signals import Signals

_NAME_COLUMNS = ("key", "tag", "name", "variable", "")  # "metric" is reduced to "".
_WITH_COMMA = re.compile(r"[-+−]?([1-9]\d{0,2}([. \xa0\u202f]\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?%?")
"""A number as it is written where the comma is the decimal mark."""
_SAMPLED = 200


def read(text: LogText, recorder: Recorder) -> Iterator[Signals] | None:
    table = _find_table(text.head, text.path.name, recorder.keys.named)
    if table is None:
        return None
    recorder.format = "csv"
    header = _one_run(table.header, recorder)
    cells = _cells(text, table)
    names = [key_words(cell) for cell in header]
    ranks = [(m[1], at) for at, key in enumerate(header) if (m := meaning(key)) and m[0] == "step"]
    step = min(ranks)[1] if ranks else None
    if "value" in names and any(name in names for name in _NAME_COLUMNS) and len(names) < 10:
        return recorder.add_all(_long_rows(cells, names, step))
    rows = _oldest_first(cells, step)
    return recorder.add_all(LogRow(dict(zip(header, row, strict=False))) for row in rows)


def _find_table(head: str, name: str, named: Collection[str]) -> Table | None:
    """The table that `head` begins, if it is one."""

    def is_known(cell: str) -> bool:
        return cell in named or (len(cell) < 300 and meaning(_metric(cell)) is not None)

    lines = [line[:100_000] + "\n" for line in head.splitlines()[:_SAMPLED]]
    try:
        table = read_table(lines, name, is_known)
    except (InputError, csv.Error):
        return None
    body = csv.reader(lines[table.header_line :], delimiter=table.delimiter)
    rows = list(islice((cells for cells in body if any(cells)), 20))
    named_cells = not any(number(cell) is not None or len(cell) > 300 for cell in table.header)
    # A line of a console may have commas and the word `reward` too, but no numbers below that word.
    known = [place for place, cell in enumerate(table.header) if is_known(cell)]
    below = (row[place] for row in rows for place in known if place < len(row))
    numeric = any(number(_with_point(cell)) is not None for cell in below)
    stray = table.header_line > 1 and (len(table.header) == 1 or not rows)
    if stray or table.header[0].startswith("{") or not known:
        return None
    return table if named_cells and (numeric or not rows) else None


def _metric(cell: str) -> str:
    """W&B's panels export `run name - train/reward`."""
    return cell.rpartition(" - ")[2]


def _one_run(header: tuple[str, ...], recorder: Recorder) -> list[str]:
    """The header, with the columns of other runs and W&B's `__MIN` and `__MAX` left unnamed."""
    owners = [cell.rpartition(" - ")[0] for cell in header]
    runs = list(dict.fromkeys(filter(None, owners)))
    wanted = ("", recorder.choose_run(runs, "file") or "")
    names: list[str] = []
    taken: set[str] = set()
    for cell, owner in zip(header, owners, strict=True):
        name = cell if cell in recorder.keys.named else _metric(cell)
        ours = cell in recorder.keys.named or owner in wanted
        kept = ours and name not in taken and not cell.endswith(("__MIN", "__MAX"))
        names.append(name if kept else "")
        taken.add(names[-1])
    return names


def _cells(text: LogText, table: Table) -> Iterator[list[str]]:
    # A last line without its end is torn if it lacks cells, and its last number may be cut short.
    lines = (
        line
        for line in islice(text.lines(), table.header_line, None)
        if line.endswith(("\n", "\r")) or line.count(table.delimiter) + 1 >= len(table.header)
    )
    reader = csv.reader(lines, delimiter=table.delimiter, skipinitialspace=True)
    sample = csv.reader(text.head.splitlines()[table.header_line :], delimiter=table.delimiter)
    try:
        # `1,234` has a decimal comma between semicolons, or if a cell such as `0,5` shows it.
        commas = any(
            _WITH_COMMA.fullmatch(cell) and (table.delimiter == ";" or not GROUPED.fullmatch(cell))
            for cell in map(str.strip, chain.from_iterable(islice(sample, _SAMPLED)))
            if "," in cell
        )
        yield from (list(map(_with_point, cells)) for cells in reader) if commas else reader
    except csv.Error as error:
        line = table.header_line + reader.line_num
        raise InputError(f"line {line} is not valid CSV ({error})") from None


def _with_point(cell: str) -> str:
    is_number = _WITH_COMMA.fullmatch(cell.strip())
    return re.sub(r"[.\s]", "", cell).replace(",", ".") if is_number else cell


def _long_rows(cells: Iterator[list[str]], names: list[str], step: int | None) -> Iterator[LogRow]:
    """`step,metric,value`."""
    if step is None:
        raise InputError("a table with a row for each value needs a `step` column")
    key, value = next(names.index(n) for n in _NAME_COLUMNS if n in names), names.index("value")
    return by_step(
        (at, row[key], row[value])
        for row in cells
        if len(row) > max(key, value, step) and (at := number(row[step])) is not None
    )


def _oldest_first(cells: Iterator[list[str]], step: int | None) -> Iterable[list[str]]:
    head = list(islice(cells, 3))
    found = (number(row[step]) for row in head if step is not None and step < len(row))
    steps = [at for at in found if at is not None]
    falls = len(steps) == 3 and steps[0] > steps[1] > steps[2]
    return [*head, *cells][::-1] if falls else chain(head, cells)
