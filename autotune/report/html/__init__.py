"""The HTML report: one file that works offline."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autotune.report import text
from autotune.report.answer import answer_for
from autotune.report.configs import read_settings
from autotune.report.html.comparison import side_by_side
from autotune.report.html.page import Page, write_page
from autotune.report.html.provenance import provenance
from autotune.report.html.short_config import short_config
from autotune.report.html.sides import sides_of
from autotune.report.html.standings import standings
from autotune.report.html.study import study_view
from autotune.report.html.trials import trial_view
from autotune.report.in_force import chosen_values
from autotune.report.overview import Folder, Overview, read_overview
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Value


def write_report(folder: Folder, out: Path) -> Path:
    """Write the report of a study or a run, as far as it has come."""
    overview = read_overview(folder)
    settings = _settings(overview)
    config = folder.config_path if isinstance(folder, RunFolder) else folder.best_path
    views = [trial_view(overview, t, settings[t.number], len(settings)) for t in overview.trials]
    tuned = chosen_values(overview.best) if overview.best else {}
    page = Page(
        kind="Study" if overview.manifest else "Run",
        name=overview.name,
        answer=answer_for(overview, shared=True),
        trials=views,
        opening=[str(t.number) for t in sorted(overview.trials, key=overview.rank)[:1]],
        study=study_view(overview, overview.manifest) if overview.manifest else None,
        config=short_config(config, tuned) if overview.best or not overview.manifest else None,
        provenance=provenance(overview, settings),
    )
    return write_page(page, out)


def write_comparison(folders: Sequence[Folder], out: Path) -> Path:
    """Write one report of several studies or runs, side by side."""
    overviews = [read_overview(folder) for folder in folders]
    sides, total = sides_of(overviews), sum(len(each.trials) for each in overviews)
    views, opening = [], []
    for at, side in enumerate(sides, start=1):
        settings = _settings(side.overview)
        for trial in side.overview.trials:
            view = trial_view(side.overview, trial, settings[trial.number], total)
            name = f"{side.name}, {view.name}" if side.overview.manifest else side.name
            views.append(replace(view, key=f"{at}.{view.key}", name=name, best=False, why=""))
            opening += [views[-1].key] if trial == side.trial else []
    cards = {side.name: answer_for(side.overview, shared=True) for side in sides}
    name, tables = text.listed(list(cards)), side_by_side(sides)
    return write_page(
        Page("Comparison", name, standings(sides), views, opening, cards, tables), out
    )


def _settings(overview: Overview) -> dict[int, dict[str, Value]]:
    """Sampled trials differ only in their parameters, so one config is read for them all."""
    shared: dict[str | None, dict[str, Value]] = {}
    for trial in overview.trials:
        if not shared.get(trial.baseline):
            shared[trial.baseline] = read_settings(overview.run(trial))
    return {trial.number: shared[trial.baseline] | trial.params for trial in overview.trials}
