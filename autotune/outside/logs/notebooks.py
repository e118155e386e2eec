"""The output of a Jupyter notebook, as a console would have shown it."""

import re
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from autotune.outside.logs.console import ConsoleParser
from autotune.outside.logs.home_made import is_header
from autotune.outside.logs.records import Recorder
from trainer.errors import InputError

_FULL_BAR = re.compile(r"""<progress value=['"](\d+)['"] max=['"]\1['"]""")


def chosen_output(cells: list[dict[str, Any]], recorder: Recorder) -> str:
    """Each cell that trained is a run of its own. If none did, any may show why."""
    try:
        outputs = {f"cell-{n}": _output(cell.get("outputs", [])) for n, cell in enumerate(cells, 1)}
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"the notebook is damaged ({error})") from None
    sizes = {name: size for name, output in outputs.items() if (size := _rewards(output, recorder))}
    run = recorder.choose_run(sorted(sizes, key=sizes.__getitem__)[::-1], "notebook")
    return outputs[run] if run else "\n".join(outputs.values())


def _rewards(output: str, recorder: Recorder) -> int:
    parser = ConsoleParser(Recorder(recorder.keys.columns))
    return sum(record.reward is not None for record in parser.feed(output) + parser.close())


def _output(outputs: list[dict[str, Any]]) -> str:
    """Beside a table of metrics, sample text is left out."""
    printed = errors = tables = ""
    for output in outputs:
        printed += "".join(output.get("text", ""))
        tables += _table("".join(output.get("data", {}).get("text/html", "")))
        if "ename" in output:
            errors += f"Traceback (most recent call last):\n{output['ename']}: {output['evalue']}\n"
    return (tables or printed) + "\n" + errors


def _table(html: str) -> str:
    """The table of metrics that Transformers draws below its progress bar, if `html` is that."""
    rows = []
    with suppress(ElementTree.ParseError):
        table = ElementTree.fromstring(html[html.find("<table") : html.rfind("</table>") + 8])
        rows = [[(cell.text or "").strip() or "-" for cell in row] for row in table.iter("tr")]
    end = ["Training completed."] if _FULL_BAR.search(html) else []
    return "".join("\t".join(row) + "\n" for row in [*rows, end]) * any(map(is_header, rows))
