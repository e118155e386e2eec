"""CSV files: a W&B export, or a home-made loop's, with a column a metric or a row a value."""

import csv
import re
import sys
from collections.abc import Collection, Iterator
from itertools import chain, groupby, islice

from autotune.outside.logs.key_table import key_words, meaning, named_signal
from autotune.outside.logs.log_format import GROUPED, LogRow, number
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.text import LogText
from trainer.data.tables import Table, read_table
from trainer.errors import InputError
from trainer.signals import Signals

_NAME_COLUMNS = ("key", "tag", "name", "variable", "")  # "metric" is reduced to "".
_WITH_COMMA = re.compile(r"[-+−]?([1-9]\d{0,2}([. \xa0\u202f]\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?%?")
"""A number as it is written where the comma is the decimal mark."""
_SAMPLED, _MOST_REVERSED, _MOST_VALUES = 200, 20_000, 1_000_000


def read(text: LogText, recorder: Recorder) -> Iterator[Signals] | None:
    table = _find_table(text.head, text.path.name, recorder.keys.named)
    if table is None:
        return None
    recorder.format = "csv"
    header = _one_run(table.header, recorder, text.run)
    cells = _cells(text, table)
    names = [key_words(cell) for cell in header]
    if "value" in names and any(name in names for name in _NAME_COLUMNS) and len(names) < 10:
        return recorder.add_all(_long_rows(cells, header, recorder.keys.named))
    rows = (LogRow(dict(zip(header, row, strict=False))) for row in cells)
    return recorder.add_all(_oldest_first(rows, header))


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


def _one_run(header: tuple[str, ...], recorder: Recorder, run: str | None) -> list[str]:
    """The header, with the columns of other runs and W&B's `__MIN` and `__MAX` left unnamed."""
    owners = [cell.rpartition(" - ")[0] for cell in header]
    runs = list(dict.fromkeys(filter(None, owners)))
    wanted = ("", recorder.choose_run(runs, run, "file") or "")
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
        if line.endswith("\n") or line.count(table.delimiter) + 1 >= len(table.header)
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


def _step_column(header: list[str]) -> str | None:
    ranked = [(found[1], key) for key in header if (found := meaning(key)) and found[0] == "step"]
    return min(ranked)[1] if ranked else None


def _long_rows(
    cells: Iterator[list[str]], header: list[str], named: Collection[str]
) -> Iterator[LogRow]:
    """`step,metric,value`. Such files are often sorted by metric, so steps are gathered first."""
    names = [key_words(cell) for cell in header]
    key = next(names.index(name) for name in _NAME_COLUMNS if name in names)
    value, step = names.index("value"), _step_column(header)
    if step is None:
        raise InputError("a table with a row for each value needs a `step` column")
    place = header.index(step)
    useful = (
        (at, sys.intern(row[key]), number(row[value]))
        for row in cells
        if len(row) > max(key, value, place) and (at := number(row[place])) is not None
        if row[key] in named or meaning(row[key]) or named_signal(row[key])
    )
    kept = list(islice(useful, _MOST_VALUES))
    if next(useful, None):
        raise InputError(f"it has over {_MOST_VALUES:,} values; give each metric a column")
    for at, group in groupby(sorted(kept, key=lambda cell: cell[0]), key=lambda cell: cell[0]):
        yield LogRow({"step": at, **{name: text for _, name, text in group}})


def _oldest_first(rows: Iterator[LogRow], header: list[str]) -> Iterator[LogRow]:
    step = _step_column(header) or ""
    head = list(islice(rows, 3))
    steps = [at for row in head if (at := number(row.values.get(step))) is not None]
    if len(steps) < 3 or not steps[0] > steps[1] > steps[2]:
        return chain(head, rows)
    head += islice(rows, _MOST_REVERSED)
    if next(rows, None):
        raise InputError(f"the table has over {_MOST_REVERSED:,} rows; sort it oldest first")
    return reversed(head)
