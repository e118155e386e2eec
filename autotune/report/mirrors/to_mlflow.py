"""MLflow: a parent run for a study, and a child for each trial.

Each run carries tags that say how much of the folder it holds, so any later process can go on
from there. MLflow cannot forget a step, so a run whose steps a resume has cut back is replaced.
"""

import itertools
import json
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from autotune.report import text
from autotune.report.answer import answer_for
from autotune.report.configs import shareable_config
from autotune.report.html import write_report
from autotune.report.mirrors import chosen_tracking_uri, mlflow_database, thinning
from autotune.report.mirrors.source import (
    Source,
    change_marker,
    curves,
    digest,
    identity,
    read_source,
)
from autotune.report.overview import Folder, Overview
from autotune.store.run_records import Value
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Range, TrialRecord

_FOLDER, _KEY, _HOLDS, _MARKER = (f"autotune.{n}" for n in ("folder", "key", "holds", "marker"))
_POINTS, _BEST, _CLOCK = "autotune.points", "autotune.best", "autotune.clock"
_PARENT = "study"
_MOST_METRICS, _MOST_PARAMS, _LONGEST_VALUE = 1000, 100, 5000
# By default, the client tries an unreachable server for minutes. The next sync is the retry.
_IMPATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


@dataclass
class _Mirrored:
    id: str
    start_ms: int
    tags: dict[str, str]


class MlflowMirror:
    def __init__(self, folder: Folder) -> None:
        for name, value in _IMPATIENCE.items():
            os.environ.setdefault(name, value)
        uri = chosen_tracking_uri()
        if uri is None:
            mlflow_database.prepare_database(folder)
        self._client = MlflowClient(uri or mlflow_database.database_uri(folder))
        self._artifacts = None if uri else mlflow_database.artifacts_uri(folder)
        self._identity = identity(folder)
        self._runs: dict[str, _Mirrored] = {}
        self._experiment_id = ""

    def sync(self, overview: Overview, *, last: bool) -> None:
        if not self._experiment_id:
            self._open(overview)
        if overview.manifest and _PARENT not in self._runs:
            self._create(_PARENT, overview.name, {})
        for trial in overview.trials:
            self._sync_trial(overview, trial)
        if overview.manifest:
            self._sync_parent(overview, last)
        if last:
            self._attach_report(overview, self._runs[_PARENT if overview.manifest else "0"])

    def save_view(self, overview: Overview) -> str:
        """Save a table of the trials as a view, and return the page of the UI that shows it."""
        page = f"#/experiments/{self._experiment_id}/runs?workflowType=machine_learning"
        if overview.manifest is None:
            return page
        metrics = ("final_score", "test_score", "final_kl", "interventions")
        view = {
            # Without the parent, its children are not folded away.
            "searchFilter": f"tags.`{_FOLDER}` = '{self._identity}' and tags.trial != ''",
            "orderByKey": "metrics.`final_score`",
            "orderByAsc": False,
            "selectedColumns": [
                *(f"metrics.`{name}`" for name in metrics),
                *(f"params.`{_name(key)}`" for key in overview.manifest.parameters),
                "tags.`outcome`",
            ],
        }
        tag = f"mlflow.sharedViewState.{self._identity}"
        self._client.set_experiment_tag(self._experiment_id, tag, json.dumps(view))
        return f"{page}&viewStateShareKey={self._identity}"

    def _open(self, overview: Overview) -> None:
        folder = self._identity
        # MLflow refuses a changed parameter, so a study whose ranges change is mirrored afresh.
        ranges = overview.manifest.parameters if overview.manifest else {}
        self._identity += f"-{digest([{key: _range(each) for key, each in ranges.items()}])[:6]}"
        known = []
        if self._artifacts:
            # The folder's own database is searched whole, as a run's folder may have been renamed.
            everywhere = [e.experiment_id for e in self._client.search_experiments()]
            known = list(self._search(everywhere, folder))
        if known:
            self._experiment_id = known[0].info.experiment_id
        else:
            self._experiment_id = self._experiment(overview.name)
            known = list(self._search([self._experiment_id], folder))
        for run in known:
            tags = dict(run.data.tags)
            if tags[_FOLDER] == self._identity:
                self._runs[tags[_KEY]] = _Mirrored(run.info.run_id, run.info.start_time, tags)
            else:
                self._client.delete_run(run.info.run_id)

    def _experiment(self, default_name: str) -> str:
        """A deleted experiment keeps its name and takes no runs. It is not ours to restore."""
        if wanted := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            if self._is_active(wanted):
                return wanted
            print(f"MLFLOW_EXPERIMENT_ID={wanted} is not an active experiment here", flush=True)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or default_name
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        while found := self._client.get_experiment_by_name(name := next(names)):
            if found.lifecycle_stage == "active":
                return str(found.experiment_id)
        kind = {"mlflow.experimentKind": "custom_model_development"}
        return str(self._client.create_experiment(name, self._artifacts, kind))

    def _is_active(self, experiment_id: str) -> bool:
        try:
            return bool(self._client.get_experiment(experiment_id).lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                return False
            raise

    def _search(self, experiments: list[str], folder: str) -> Iterator[Run]:
        ours, token = f"tags.`{_FOLDER}` LIKE '{folder}-%'", None
        while True:
            page = self._client.search_runs(experiments, ours, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(self, key: str, name: str, tags: dict[str, str]) -> _Mirrored:
        tags = {**tags, _FOLDER: self._identity, _KEY: key}
        info = self._client.create_run(self._experiment_id, tags=tags, run_name=name).info
        self._runs[key] = _Mirrored(info.run_id, info.start_time, tags)
        return self._runs[key]

    def _sync_trial(self, overview: Overview, trial: TrialRecord) -> None:
        key, marker = str(trial.number), change_marker(overview, trial)
        run = self._runs.get(key)
        if run and run.tags.get(_MARKER) == marker:
            return
        source = read_source(overview, trial)
        if trial.state == "running" and not source.run.exists():
            return
        held = _held(run.tags.get(_HOLDS, ""), source) if run else None
        if run and _CLOCK not in run.tags and run.tags.get("state") == trial.state != "running":
            # Release 0.1.0 mirrored this trial to its end, with another digest.
            self._set_tags(run, {**source.tags, _MARKER: marker})
            return
        if run is None or held is None:
            if run:
                self._client.delete_run(run.id)
            parent = self._runs.get(_PARENT)
            run = self._create(
                key, source.name, {"mlflow.parentRunId": parent.id} if parent else {}
            )
            self._log_params(run, source.params)
            self._client.log_text(run.id, shareable_config(source.run.config_path), "config.yaml")
        self._extend(run, source, held or 0)
        self._set_tags(run, {_MARKER: marker})

    def _extend(self, run: _Mirrored, source: Source, held: int) -> None:
        planned, ended = source.params.get("steps"), source.trial.state != "running"
        planned = planned if isinstance(planned, int) else 0
        metrics, now_ms = [], int(run.tags.get(_CLOCK, run.start_ms))
        for window in thinning.windows(held, len(source.lines), planned, ended=ended):
            points, now_ms = _points(source.lines[window.start : window.stop], now_ms)
            metrics += points
            held = window.stop
        end_ms = max(now_ms, run.start_ms + round(1000 * source.trial.seconds))
        steps = source.trial.steps
        metrics += [Metric(_metric_name(k), v, end_ms, steps) for k, v in source.final.items()]
        # Should the process die among the batches, the next one finds this and replaces the run.
        self._set_tags(run, {_HOLDS: "unknown"})
        for start in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(run.id, metrics=metrics[start : start + _MOST_METRICS])
        self._set_tags(run, {**source.tags, _HOLDS: _holding(source, held), _CLOCK: str(now_ms)})
        if not ended:
            return
        if source.incidents:
            lines = "".join(f"{incident.model_dump_json()}\n" for incident in source.incidents)
            self._client.log_text(run.id, lines, "incidents.jsonl")
        status = "FAILED" if source.trial.state == "failed" else "FINISHED"
        self._client.set_terminated(run.id, status, end_ms)

    def _sync_parent(self, overview: Overview, last: bool) -> None:
        assert overview.manifest is not None
        run, best = self._runs[_PARENT], overview.best
        marker = digest([len(overview.ended), overview.asked, best, overview.confirmation, last])
        if run.tags.get(_MARKER) == marker:
            return
        answer = answer_for(overview, shared=True)
        ranges = overview.manifest.parameters.items()
        self._log_params(run, {f"search.{key}": _range(searched) for key, searched in ranges})
        figures = {"best_score": best.score, "best_test_score": best.test_score} if best else {}
        # The best so far, one point for each change of answer, so that no step comes twice.
        point = int(run.tags.get(_POINTS, 0))
        if figures and run.tags.get(_BEST) != digest([figures]):
            self._set_tags(run, {_POINTS: str(point + 1)})
            now_ms = round(1000 * time.time())
            points = [Metric(k, v, now_ms, point) for k, v in figures.items() if v is not None]
            self._client.log_batch(run.id, metrics=points)
        status = "FINISHED" if overview.finished else "KILLED" if last else "RUNNING"
        if status == "RUNNING":
            self._client.update_run(run.id, status)
        else:
            self._client.set_terminated(run.id, status)
        tags = {"answer": answer.headline, "standing": answer.standing, _MARKER: marker}
        tags[_BEST] = digest([figures])
        self._set_tags(run, tags | {"best_trial": str(best.number) if best else "none"})

    def _attach_report(self, overview: Overview, run: _Mirrored) -> None:
        folder = overview.folder
        if isinstance(folder, StudyFolder) and folder.best_path.exists():
            self._client.log_text(run.id, shareable_config(folder.best_path), "best.yaml")
        with tempfile.TemporaryDirectory(prefix="autotune-report-") as scratch:
            self._client.log_artifact(run.id, write_report(folder, Path(scratch, "report.html")))

    def _log_params(self, run: _Mirrored, values: Mapping[str, Value]) -> None:
        params = [Param(_name(key), _spelling(value)) for key, value in values.items()]
        for start in range(0, len(params), _MOST_PARAMS):
            self._client.log_batch(run.id, params=params[start : start + _MOST_PARAMS])

    def _set_tags(self, run: _Mirrored, tags: Mapping[str, str]) -> None:
        changed = {key: value for key, value in tags.items() if run.tags.get(key) != value}
        if changed:
            batch = [RunTag(_name(key), _spelling(value)) for key, value in changed.items()]
            self._client.log_batch(run.id, tags=batch)
            run.tags |= changed


def _points(lines: Sequence[str], clock_ms: int) -> tuple[list[Metric], int]:
    """What stands for a window of records, and the run's time at its end."""
    series: dict[str, list[thinning.Point]] = {}
    moments = []
    for place, (step, values) in enumerate(map(curves, lines)):
        seconds = values.get("step_seconds", 0.0)
        clock_ms += round(1000 * seconds) if math.isfinite(seconds) else 0
        moments.append((clock_ms, step))
        for name, value in values.items():
            series.setdefault(name, []).append((place, value))
    return [
        Metric(_metric_name(name), value, *moments[place])
        for name, points in series.items()
        for place, value in sorted(thinning.chosen(points))
    ], clock_ms


def _holding(source: Source, count: int, ended: bool | None = None) -> str:
    """Describes the first `count` steps, and what else a run cannot take back."""
    ended = source.trial.state != "running" if ended is None else ended
    fixed: Sequence[object] = [source.params, source.digest_of(count), ended and source.final]
    return f"{count}:{digest(fixed)}"


def _held(holds: str, source: Source) -> int | None:
    """How many of the trial's steps the run holds; `None` if it holds any that are gone."""
    count = holds.partition(":")[0]
    if count.isdigit() and holds in (
        _holding(source, int(count)),
        _holding(source, int(count), False),
    ):
        return int(count)
    return None


def _name(key: str) -> str:
    """MLflow refuses other characters, such as the @ in `mean@1`, and names like paths."""
    return re.sub(r"[^\w.\- :]|^\.", "_", key)[:250]


@cache
def _metric_name(key: str) -> str:
    """A slash stays, as MLflow groups its charts by it."""
    return "/".join(_name(part) or "_" for part in key.replace("@", "_at_").split("/"))[:250]


def _spelling(value: Value) -> str:
    return text.printable(value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]


def _range(searched: Range) -> str:
    if searched.choices is not None:
        return json.dumps(searched.choices)
    return f"{searched.low:g} to {searched.high:g}" + (", log" if searched.log else "")
