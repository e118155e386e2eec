"""MLflow: a parent run for a study, and a child for each trial.

Each run carries a tag that says how much of the folder it holds, so any later process can go on
from there. MLflow cannot forget a step, so a run whose steps a resume has cut back is replaced.
"""

import itertools
import json
import math
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from autotune.report import text
from autotune.report.configs import shareable_config
from autotune.report.html import write_report
from autotune.report.mirrors import chosen_tracking_uri, mlflow_database
from autotune.report.mirrors.source import Source, curves, digest
from autotune.report.overview import Folder, Overview
from autotune.store import files
from autotune.store.run_records import Value
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import TrialRecord

_FOLDER, _KEY, _SENT, _MARKER = (f"autotune.{n}" for n in ("folder", "key", "sent", "marker"))
_PARENT = "study"
_MOST_RUNS, _LONGEST_VALUE = 50_000, 5000
_WHOLE_STEPS = 1000
"""MLflow pays for each point, so from here on the gap between steps doubles with their number."""
# By default, the client tries an unreachable server for minutes. The next sync is the retry.
_IMPATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}


class MlflowMirror:
    def __init__(self, folder: Folder) -> None:
        for name, value in _IMPATIENCE.items():
            os.environ.setdefault(name, value)
        if not (uri := chosen_tracking_uri()):
            mlflow_database.prepare_database(folder)
        self._client = MlflowClient(uri or mlflow_database.database_uri(folder))
        self._artifacts = None if uri else mlflow_database.artifacts_uri(folder)
        # It tells this folder's runs from others on a shared tracker, wherever the folder is moved.
        if not (identity := folder.path / ".mirror-id").exists():
            files.write_atomic(identity, uuid.uuid4().hex[:12])
        self._identity = identity.read_text().strip()
        self._runs: dict[str, Run] = {}
        self.experiment = ""

    def sync(self, overview: Overview, *, last: bool) -> None:
        """Send whatever the tracker lacks. `last` is the final call of this process."""
        if not self.experiment:
            self.experiment = self._experiment(overview.name)
            ours = f"tags.`{_FOLDER}` LIKE '{self._identity}%'"
            found = self._client.search_runs([self.experiment], ours, max_results=_MOST_RUNS)
            self._runs = {run.data.tags[_KEY]: run for run in found}
        if overview.manifest and _PARENT not in self._runs:
            self._create(_PARENT, overview.name)
        for trial in overview.trials:
            self._sync_trial(overview, trial)
        if overview.manifest:
            self._tag(_PARENT, {"best_trial": overview.best.number if overview.best else "none"})
            status = "FINISHED" if overview.finished else "KILLED" if last else "RUNNING"
            if status != (parent := self._runs[_PARENT].info).status:
                self._client.set_terminated(parent.run_id, status)
        if last:
            self._attach_report(overview.folder, self._runs[_PARENT if overview.manifest else "0"])

    def _experiment(self, default_name: str) -> str:
        """A deleted experiment keeps its name and takes no runs. It is not ours to restore."""
        if wanted := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return wanted
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or default_name
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        while found := self._client.get_experiment_by_name(name := next(names)):
            if found.lifecycle_stage == "active":
                return str(found.experiment_id)
        kind = {"mlflow.experimentKind": "custom_model_development"}
        return str(self._client.create_experiment(name, self._artifacts, kind))

    def _create(self, key: str, name: str) -> str:
        tags = {_FOLDER: self._identity, _KEY: key}
        if parent := self._runs.get(_PARENT):
            tags["mlflow.parentRunId"] = parent.info.run_id
        self._runs[key] = self._client.create_run(self.experiment, tags=tags, run_name=name)
        return str(self._runs[key].info.run_id)

    def _sync_trial(self, overview: Overview, trial: TrialRecord) -> None:
        key, path = str(trial.number), overview.run(trial).metrics_path
        tags = self._runs[key].data.tags if key in self._runs else {}
        # This changes whenever the trial may have, and costs no reading of its curves.
        marker = digest(trial, path.exists() and path.stat().st_size, trial == overview.best)
        ended = trial.state != "running"
        if tags.get(_MARKER) == marker or not (ended or overview.run(trial).exists()):
            return
        source = Source(overview, trial)
        count, _, sent = tags.get(_SENT, "").partition(":")
        held = int(count or 0)
        # Release 0.1.0 tagged its runs otherwise. Those that it mirrored to their end stay.
        whole = sent == source.digest_of(len(source.lines), source.final) or not count
        if not (whole and ended and tags.get("state") == trial.state):
            if sent != source.digest_of(held):
                self._start_afresh(key, source)
                held = 0
            self._extend(key, source, held)
        self._tag(key, {**source.tags, _MARKER: marker})

    def _start_afresh(self, key: str, source: Source) -> None:
        if key in self._runs:
            self._client.delete_run(self._runs[key].info.run_id)
        run_id = self._create(key, source.name)
        params = [Param(_name(name), _spelling(value)) for name, value in source.params.items()]
        self._client.log_batch(run_id, params=params)
        self._client.log_text(run_id, shareable_config(source.run.config_path), "config.yaml")

    def _extend(self, key: str, source: Source, held: int) -> None:
        run, trial, count = self._runs[key].info, source.trial, len(source.lines)
        ended, points = trial.state != "running", list(_points(source, held))
        points += [(name, trial.steps, value) for name, value in source.final.items()]
        now_ms = round(1000 * time.time())
        # Should the process die before the second tag, the next one replaces the run.
        self._tag(key, {_SENT: "0:unknown"})
        metrics = [Metric(_metric_name(name), value, now_ms, step) for name, step, value in points]
        self._client.log_batch(run.run_id, metrics=metrics)
        if ended and source.incidents:
            lines = "".join(f"{incident.model_dump_json()}\n" for incident in source.incidents)
            self._client.log_text(run.run_id, lines, "incidents.jsonl")
        if ended:
            end_ms = run.start_time + round(1000 * trial.seconds)
            status = "FAILED" if trial.state == "failed" else "FINISHED"
            self._client.set_terminated(run.run_id, status, end_ms)
        self._tag(key, {_SENT: f"{count}:{source.digest_of(count, source.final)}"})

    def _attach_report(self, folder: Folder, run: Run) -> None:
        if isinstance(folder, StudyFolder) and folder.best_path.exists():
            self._client.log_text(run.info.run_id, shareable_config(folder.best_path), "best.yaml")
        with tempfile.TemporaryDirectory(prefix="autotune-report-") as scratch:
            report = write_report(folder, Path(scratch, "report.html"))
            self._client.log_artifact(run.info.run_id, report)

    def _tag(self, key: str, tags: Mapping[str, Value]) -> None:
        run_id = self._runs[key].info.run_id
        batch = [RunTag(_name(name), _spelling(value)) for name, value in tags.items()]
        self._client.log_batch(run_id, tags=batch)
        self._runs[key] = self._client.get_run(run_id)


def _points(source: Source, start: int) -> Iterator[tuple[str, int, float]]:
    """Validations, incidents and values that are not finite are never left out."""
    eventful = {source.trial.steps, *(incident.step for incident in source.incidents)}
    for step, values in map(curves, source.lines[start:]):
        due = step % 2 ** (step // _WHOLE_STEPS).bit_length() == 0
        if due or step in eventful or "score" in values or not math.isfinite(sum(values.values())):
            yield from ((name, step, value) for name, value in values.items())


def _name(key: str) -> str:
    """MLflow refuses other characters, such as the @ in `mean@1`, and names like paths."""
    return re.sub(r"[^\w.\- :]|^\.", "_", key)[:250]


@cache
def _metric_name(key: str) -> str:
    """A slash stays, as MLflow groups its charts by it."""
    return "/".join(_name(part) or "_" for part in key.replace("@", "_at_").split("/"))[:250]


def _spelling(value: Value) -> str:
    return text.printable(value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
