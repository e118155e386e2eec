"""A study's trials as CSV, safe to open in a spreadsheet."""

import csv
import io
import json

from autotune.report import text
from autotune.report.overview import Folder, outcome, read_overview

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def status_csv(folder: Folder) -> str:
    """A row for each trial, with a column for each field, and `params.KEY` and the like."""
    overview, rows = read_overview(folder), []
    for trial in overview.trials:
        row = {"number": trial.number, "outcome": outcome(trial), "best": trial == overview.best}
        for name, value in trial.model_dump().items():
            nested = value if isinstance(value, dict) else {}
            row |= {f"{name}.{key}": inner for key, inner in nested.items()}
            row |= {} if name in ("params", "settled", "comparison") else {name: value}
        rows.append(row)
    columns = list(dict.fromkeys(["number", *(name for row in rows for name in row)]))
    out = io.StringIO()
    writer = csv.DictWriter(out, columns, lineterminator="\n")
    writer.writerow({name: _cell(name) for name in columns})
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return out.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value) if value else ""
    if not isinstance(value, str):
        return value
    shown = text.printable(value)
    return f"'{shown}" if shown.lstrip(" \n").startswith(_FORMULA_STARTS) else shown
