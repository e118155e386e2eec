"""Output that is held inside a Jupyter notebook, or a Kaggle log."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from html.parser import HTMLParser
from typing import Any

from autotune.outside.logs import console
from autotune.outside.logs.home_made import is_header
from autotune.outside.logs.json_logs import items, whole
from autotune.outside.logs.records import Recorder
from autotune.outside.logs.text import LogText
from trainer.errors import InputError
from trainer.signals import Signals

_KAGGLE = re.compile(r'\s*\[?(?=\s*\{(?:[^{}"]|"(?:[^"\\]|\\.)*"){0,99}?"stream_name")')
_NOTEBOOK = re.compile(r'\s*\{\s*"(?:cells|nbformat\w*|metadata)"')
_LONGEST_MB = 128


def read(text: LogText, recorder: Recorder) -> Iterator[Signals] | None:
    pieces: Iterator[str]
    if kaggle := _KAGGLE.match(text.head):
        pieces = (str(item.get("data", "")) for item in items(text.head[kaggle.end() :], text.rest))
    elif _NOTEBOOK.match(text.head) and (
        '"cell_type"' in text.head or text.path.suffix == ".ipynb"
    ):
        pieces = _chosen_output(text, recorder)
    else:
        return None
    text.read_as_it_grows = False
    return console.read(replace(text, head="", rest=pieces), recorder)


def _chosen_output(text: LogText, recorder: Recorder) -> Iterator[str]:
    """Each cell that trained is a run of its own. If none did, any may show why."""
    try:
        cells = json.loads(whole(text.head, text.rest, _LONGEST_MB, "a notebook"))["cells"]
        outputs = {f"cell-{n}": _output(cell.get("outputs", [])) for n, cell in enumerate(cells, 1)}
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"the notebook is damaged ({error})") from None
    sizes = {name: size for name, output in outputs.items() if (size := _rewards(output, recorder))}
    run = recorder.choose_run(sorted(sizes, key=sizes.__getitem__)[::-1], text.run, "notebook")
    yield outputs[run] if run else "\n".join(outputs.values())


def _rewards(output: str, recorder: Recorder) -> int:
    parser = console.ConsoleParser(Recorder(recorder.keys.columns))
    return sum(record.reward is not None for record in parser.feed(output) + parser.close())


def _output(outputs: list[dict[str, Any]]) -> str:
    """As a console would have shown it. Beside a table of metrics, sample text is left out."""
    printed, errors, table = "", "", _HtmlTable()
    for output in outputs:
        printed += "".join(output.get("text", ""))
        table.feed("".join(output.get("data", {}).get("text/html", "")))
        if "ename" in output:
            errors += f"Traceback (most recent call last):\n{output['ename']}: {output['evalue']}\n"
    return (table.text() or printed) + "\n" + errors


class _HtmlTable(HTMLParser):
    """The table, and the progress bar above it, that Transformers draws in a notebook."""

    def __init__(self) -> None:
        super().__init__()
        self._rows: list[list[str]] = []
        self._in_cell = False
        self._end = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th") and self._rows:
            self._rows[-1].append("")
            self._in_cell = True
        elif tag == "progress" and not self._rows and (bar := dict(attrs)):
            self._end = "Training completed.\n" * (bar.get("value") == bar.get("max"))

    def handle_endtag(self, tag: str) -> None:
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data: str) -> None:
        if self._in_cell and self._rows[-1]:
            self._rows[-1][-1] += data

    def text(self) -> str:
        if not any(map(is_header, self._rows)):
            return ""
        lines = ("\t".join(" ".join(cell.split()) or "-" for cell in row) for row in self._rows)
        return "\n".join(lines) + "\n" + self._end
