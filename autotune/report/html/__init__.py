"""The HTML report: one file that works offline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.report import text
from autotune.report.answer import answer_for
from autotune.report.answer.sentences import Answer, Command, Fact, chosen_values
from autotune.report.configs import read_settings
from autotune.report.html import trials
from autotune.report.html.comparison import leading_trial, side_by_side
from autotune.report.html.curves import Panel, log_panels, panels_of, series_of
from autotune.report.html.page import Page, write_page
from autotune.report.html.provenance import provenance
from autotune.report.html.short_config import short_config
from autotune.report.html.study import study_view
from autotune.report.overview import Folder, Overview, read_overview
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Incident, Value
from trainer.signals import Signals


def write_report(folder: Folder, out: Path) -> Path:
    """Write the report of a study or a run, as far as it has come."""
    overview = read_overview(folder)
    settings = _settings(overview)
    config = folder.config_path if isinstance(folder, RunFolder) else folder.best_path
    finish_views = trials.start_views(overview, settings, len(overview.trials))
    study = study_view(overview, overview.manifest) if overview.manifest else None
    views = finish_views()
    leading = leading_trial(overview)
    tuned = chosen_values(overview.best) if overview.best else {}
    page = Page(
        kind="Study" if overview.manifest else "Run",
        name=overview.name,
        answer=answer_for(overview, shared=True),
        trials=views,
        panels=_panels([overview], views),
        opening=[str(leading.number)] if leading else [],
        study=study,
        config=short_config(config, tuned) if overview.best or not overview.manifest else None,
        provenance=provenance(overview, settings),
    )
    return write_page(page, out)


def write_comparison(folders: Sequence[Folder], out: Path) -> Path:
    """Write one report of several studies or runs, side by side."""
    overviews = [read_overview(folder) for folder in folders]
    settings = [_settings(overview) for overview in overviews]
    sides, total = side_by_side(overviews), sum(len(each.trials) for each in overviews)
    views, opening = [], []
    for at, (overview, name) in enumerate(zip(overviews, sides.names, strict=True)):
        for view in trials.start_views(overview, settings[at], total)():
            whole_name = f"{name}, {view.name}" if overview.manifest else name
            views.append(replace(view, key=f"{at + 1}.{view.key}", name=whole_name))
        if leading := leading_trial(overview):
            opening.append(f"{at + 1}.{leading.number}")
    page = Page("Comparison", text.listed(sides.names), sides.answer, views, sides=sides)
    return write_page(replace(page, panels=_panels(overviews, views), opening=opening), out)


def write_log_report(
    out: Path,
    *,
    name: str,
    signals: list[Signals],
    incidents: list[Incident],
    headline: str,
    facts: list[tuple[str, str]],
    healthy: bool,
    caution: str = "",
    commands: Sequence[tuple[str, str]] = (),
    cited: Sequence[str] = (),
    marks: Mapping[str, int] | None = None,
) -> Path:
    """Write the report of another trainer's log.

    `facts` are a label and a sentence each, and `commands` a text to copy and its purpose.
    `caution` is the badge of a run that has no fault, and yet no clean bill.
    """
    answer = Answer(
        headline,
        standing=(caution or "healthy") if healthy else "not healthy",
        tone=("caution" if caution else "good") if healthy else "bad",
        facts=[Fact(*fact) for fact in facts],
        commands=[Command(*command) for command in commands],
    )
    series = series_of(signals)
    panels = log_panels(series, cited)
    view = trials.log_view(series, incidents, marks or {})
    return write_page(Page("Log", name, answer, [view], panels=panels, opening=[view.key]), out)


def _panels(overviews: Sequence[Overview], views: Sequence[trials.TrialView]) -> list[Panel]:
    panels = panels_of(name for view in views for name in view.curves)
    results = (each.run(trial).read_result() for each in overviews for trial in each.trials)
    # Another trainer's score may be its training reward, which only its result tells.
    if all(result and result.validated for result in results):
        return panels
    return [replace(panel, title="Score") if panel.signal == "score" else panel for panel in panels]


def _settings(overview: Overview) -> dict[int, dict[str, Value]]:
    """Sampled trials differ only in their parameters, so one config is read for them all."""
    shared: dict[str | None, dict[str, Value]] = {}
    for trial in overview.trials:
        if not shared.get(trial.baseline):
            shared[trial.baseline] = read_settings(overview.run(trial))
    return {trial.number: shared[trial.baseline] | trial.params for trial in overview.trials}
