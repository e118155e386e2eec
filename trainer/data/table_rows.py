"""The rows of a CSV file or of a workbook."""

import csv
import datetime
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace

from trainer.data.cells import holds_lists, unpacked
from trainer.data.columns import Headings
from trainer.data.rows import DataRow
from trainer.data.tables import Table, column_name, read_table
from trainer.data.text import Notify
from trainer.errors import InputError

_SAMPLED_ROWS = 200
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt|итого|合计|合計):?", re.IGNORECASE)


def csv_rows(
    path: Path, lines: Iterable[str], headings: Headings, notify: Notify
) -> Iterator[DataRow]:
    table = read_table(lines, str(path), headings.is_known, headings.is_prompt)
    return _rows(table, f"{path}:", headings, notify)


def workbook_rows(path: Path, headings: Headings, notify: Notify) -> Iterator[DataRow]:
    """The first visible sheet that has a column of prompts."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = {n: book.get_sheet_by_name(n).to_python(skip_empty_area=False) for n in shown}
    except (CalamineError, OSError) as error:
        raise InputError(f"{path}: not a readable Excel workbook ({error})") from None
    tables = {
        name: table for name, rows in sheets.items() if (table := _sheet_table(rows, headings))
    }
    if not tables:
        raise InputError(f"{path}: the workbook is empty")
    name = next((n for n, t in tables.items() if any(map(headings.is_prompt, t.header))), None)
    name = name or next(iter(tables))
    if others := ", ".join(f"`{other}`" for other in tables if other != name):
        notify(f"Read only the sheet `{name}` of {path}, and not {others}.")
    return _rows(tables[name], f"{path}, row ", headings, notify)


def _sheet_table(rows: Iterable[Iterable[object]], headings: Headings) -> Table | None:
    """Read as the CSV file that it would be saved as, with one string for each row."""
    lines: list[str] = []
    writer = csv.writer(
        SimpleNamespace(write=lines.append), quoting=csv.QUOTE_ALL, lineterminator="\n"
    )
    writer.writerows(map(_cell_text, row) for row in rows)
    with suppress(InputError):  # It is empty.
        return read_table(lines, "the sheet", headings.is_known, headings.is_prompt, ",")
    return None


def _cell_text(cell: object) -> str:
    """As a spreadsheet shows it: every number is a float inside, and 15 digits of it count."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


def _rows(table: Table, place: str, headings: Headings, notify: Notify) -> Iterator[DataRow]:
    names = [column_name(cell) for cell in table.header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{place}{table.header_line}: two columns are called `{twice[0]}`")
    width = max(index for index, name in enumerate(["", *names]) if name or not index)
    head = list(islice(table.rows, _SAMPLED_ROWS))
    lists = {
        index
        for index, name in enumerate(names)
        if name == "answers" or holds_lists("".join(c[index : index + 1]).strip() for _, c in head)
    }
    # Other lists stay text in `extra_info`, where reward functions expect to parse them.
    answers = {index for index in lists if headings.is_answer(names[index])}
    # A prompt keeps its line ends: one that has its chat template often closes with one.
    spaces = {index: " \t\xa0" for index, name in enumerate(names) if headings.is_prompt(name)}
    for line, cells in _without_total(chain(head, table.rows), place, notify):
        texts = [cell.strip(spaces.get(index)) for index, cell in enumerate(cells)]
        row = DataRow(f"{place}{line}", _named(names, texts, answers))
        if lists or tuple(names) != table.header:
            row = replace(row, as_written=_named(table.header, texts, lists))
        if len(texts) < width or any(texts[width:]):
            problem = f"{len(texts)} cells, but the header has {width}"
            if len(texts) > len(names):
                problem += f"; put quotes around text that holds {table.delimiter!r}"
            row = replace(row, problem=problem)
        yield row


def _named(names: Iterable[str], texts: list[str], lists: set[int]) -> dict[str, object]:
    return {
        name: unpacked(text) if index in lists else text
        for index, (name, text) in enumerate(zip(names, texts, strict=False))
        if name
    }


def _without_total(
    rows: Iterator[tuple[int, list[str]]], place: str, notify: Notify
) -> Iterator[tuple[int, list[str]]]:
    """A last row that holds the word "Total", and otherwise no letters, is a spreadsheet's sum."""
    last = next(rows, None)
    for row in rows:
        if last:
            yield last
        last = row
    if last:
        words = [cell.strip() for cell in last[1] if any(map(str.isalpha, cell))]
        if len(words) == 1 and _TOTAL.fullmatch(words[0]) and not _has_sum_prompt(last[1]):
            notify(f"Left out the closing `{words[0]}` row, {place}{last[0]}, which is no prompt.")
        else:
            yield last


def _has_sum_prompt(cells: list[str]) -> bool:
    """`12+7=` has no letters either, and may well stand beside the topic `sum`."""
    return any(re.search(r"\d\s*[-+*/×=?]", cell) for cell in cells)
