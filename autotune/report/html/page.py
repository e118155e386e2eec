"""Put a page together: the template, its data, its scripts and Plotly, in one file."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic_core import to_json

from autotune.report import text
from autotune.report.answer.sentences import SETTLED_RATE, Answer, Bar
from autotune.report.html.comparison import SideBySide
from autotune.report.html.curves import PANELS, Panel
from autotune.report.html.provenance import Provenance
from autotune.report.html.short_config import ShortConfig
from autotune.report.html.study import StudyView
from autotune.report.html.trials import TrialView
from autotune.store.outputs import write_output

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("charts.js", "study.js", "trial.js", "responses.js", "address.js", "page.js")


@dataclass(frozen=True)
class Page:
    kind: str
    name: str
    answer: Answer
    trials: list[TrialView]
    study: StudyView | None = None
    config: ShortConfig | None = None
    sides: SideBySide | None = None
    opening: Sequence[str] = ()
    """The keys of the trials that are shown when the address names none."""
    provenance: Provenance | None = None
    panels: Sequence[Panel] = PANELS


def write_page(page: Page, out: Path) -> Path:
    write_output(out, _render(page))
    return out


def _render(page: Page) -> str:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": text.figure, "setting": text.setting}
    environment.globals["SETTLED_RATE"] = SETTLED_RATE
    data = {
        "trials": page.trials,
        "study": page.study,
        "panels": page.panels,
        "opening": page.opening,
    }
    html = environment.get_template("page.html").render(
        page=page,
        extent=_extent(page.answer.bars),
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        # With no "<" left in it, the data cannot end its own script element.
        data=to_json(data, inf_nan_mode="null").decode().replace("<", "\\u003c"),
        plotly=_plotly(),
        script="\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in _SCRIPTS),
    )
    return html.encode(errors="replace").decode()


def _extent(bars: list[Bar]) -> tuple[float, float]:
    """The lowest value among the bars, and the distance to the highest."""
    values = [value for bar in bars for value in (bar.score, *(bar.interval or ()))] or [0.0]
    return min(values), max(values) - min(values) or 1.0


def _plotly() -> str:
    # Found without importing the package, of which only this file is needed.
    spec = importlib.util.find_spec("plotly")
    assert spec is not None and spec.origin is not None
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
