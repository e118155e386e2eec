"""The HTML report: one file that works offline."""

from html import escape
from pathlib import Path

from autotune.report.answer import answer_for
from autotune.report.overview import Folder, read_overview
from autotune.store import files


def write_report(folder: Folder, out: Path) -> Path:
    answer = answer_for(read_overview(folder), shared=True)
    facts = "".join(f"<dt>{escape(label)}<dd>{escape(said)}" for label, said in answer.facts)
    page = f"<!doctype html><meta charset=utf-8><h1>{escape(answer.headline)}</h1><dl>{facts}</dl>"
    files.write_atomic(out, page)
    return out
