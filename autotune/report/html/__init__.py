"""The HTML report: one file that works offline."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune.report.answer import answer_for
from autotune.report.answer.sentences import Answer, Command, Fact, chosen_values
from autotune.report.configs import read_settings, shareable_config
from autotune.report.html import trials
from autotune.report.html.curves import log_panels, panels_of, series_of
from autotune.report.html.page import Page, write_page
from autotune.report.html.provenance import provenance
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
    views = [trials.trial_view(overview, t, settings[t.number]) for t in overview.trials]
    page = Page(
        kind="Study" if overview.manifest else "Run",
        name=overview.name,
        answer=answer_for(overview, shared=True),
        trials=views,
        panels=panels_of(name for view in views for name in view.curves),
        study=study_view(overview, overview.manifest) if overview.manifest else None,
        overrides=_overrides(chosen_values(overview.best) if overview.best else {}),
        config_name=config.name,
        config=shareable_config(config) if overview.best or not overview.manifest else "",
        provenance=provenance(overview, settings),
    )
    return write_page(page, out)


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
    return write_page(Page("Log", name, answer, [view], panels=panels), out)


def _settings(overview: Overview) -> dict[int, dict[str, Value]]:
    """Sampled trials differ only in their parameters, so one config is read for them all."""
    shared: dict[str | None, dict[str, Value]] = {}
    for trial in overview.trials:
        if not shared.get(trial.baseline):
            shared[trial.baseline] = read_settings(overview.run(trial))
    return {trial.number: shared[trial.baseline] | trial.params for trial in overview.trials}


def _overrides(params: Mapping[str, Value]) -> str:
    return shlex.join(
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in params.items()
    )
