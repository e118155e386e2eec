"""Put a page together: the template, its data, its scripts and Plotly, in one file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic_core import to_json

from autotune.report import text
from autotune.report.answer.sentences import Answer
from autotune.report.html.comparison import Rows
from autotune.report.html.curves import Panel, panels_of
from autotune.report.html.short_config import ShortConfig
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
    opening: Sequence[str]
    """The keys of the trials that are shown when the address names none."""
    sides: Mapping[str, Answer] | None = None
    tables: Mapping[str, Rows] | None = None
    study: Mapping[str, object] | None = None
    config: ShortConfig | None = None
    provenance: Mapping[str, object] | None = None
    panels: Sequence[Panel] = ()


def write_page(page: Page, out: Path) -> Path:
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(figure=text.figure, kl=text.kl)
    panels = page.panels or panels_of(name for view in page.trials for name in view.curves)
    data = {"trials": page.trials, "study": page.study, "panels": panels, "opening": page.opening}
    html = environment.get_template("page.html").render(
        page=page,
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        # With no "<" left in it, the data cannot end its own script element.
        data=to_json(data, inf_nan_mode="null").decode().replace("<", "\\u003c"),
        plotly=files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8"),
        script="\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in _SCRIPTS),
    )
    write_output(out, html.encode(errors="replace").decode())
    return out
