"""A study or a single run, read into one shape: a single run is a study of one trial."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from autotune.store.lock import is_locked
from autotune.store.ranking import best_trial
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult, Value
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Confirmation, Manifest, TrialRecord

Folder = StudyFolder | RunFolder

# Reports and trackers are shared, and these settings tend to hold tokens.
_SECRET_SECTION = "notify"
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Overview:
    folder: Folder
    name: str
    trials: list[TrialRecord]
    best: TrialRecord | None
    manifest: Manifest | None = None
    """`None` for a single run."""
    confirmation: Confirmation | None = None

    @property
    def asked(self) -> int:
        return self.manifest.trials if self.manifest else 1

    @property
    def ended(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.state != "running"]

    @property
    def finished(self) -> bool:
        return len(self.ended) >= max(self.asked, len(self.trials))

    @property
    def active(self) -> bool:
        """Whether a process is at work on the folder now."""
        return is_locked(self.folder.path)

    def run(self, trial: TrialRecord) -> RunFolder:
        return self.folder if isinstance(self.folder, RunFolder) else self.folder.run(trial.number)

    def rank(self, trial: TrialRecord) -> tuple[bool, bool, bool, float]:
        """Orders a table: the best, the running, the healthy and the rest, each by score."""
        best = self.best is not None and trial.number == self.best.number
        score = -math.inf if trial.score is None else trial.score
        return not best, trial.state != "running", outcome(trial) != "healthy", -score

    def label(self, trial: TrialRecord) -> str:
        if self.manifest is None:
            return "the run"
        return f"trial {trial.number}" + (f" ({trial.baseline})" if trial.baseline else "")


def read_overview(folder: Folder) -> Overview:
    if isinstance(folder, RunFolder):
        trial = _as_trial(folder.read_result())
        best = trial if trial.feasible else None
        return Overview(folder, folder.path.resolve().name, [trial], best)
    manifest, trials = folder.read_manifest(), folder.read_trials()
    confirmation = folder.read_confirmation()
    best = best_trial(trials, confirmation)
    return Overview(folder, manifest.name, trials, best, manifest, confirmation)


def outcome(trial: TrialRecord) -> str:
    """One word or two for how a trial stands."""
    if trial.state != "complete":
        return trial.state
    if not trial.healthy:
        return "unhealthy"
    return "healthy" if trial.feasible else "over budget"


def shareable_config(path: Path) -> str:
    """A config file's text without its secrets; empty where there is no file to read."""
    text, tree = _read_yaml(path)
    secrets = tree.get(_SECRET_SECTION)
    if not isinstance(secrets, dict) or not (secrets.get("webhook") or secrets.get("command")):
        return text
    kept = {key: value for key, value in tree.items() if key != _SECRET_SECTION}
    return f"# `{_SECRET_SECTION}` is left out.\n{yaml.safe_dump(kept, sort_keys=False)}"


def read_settings(run: RunFolder) -> dict[str, Value]:
    """A run's config under dotted keys, without its secrets.

    It is not validated, so that a run can be shown without its data, or by a later release.
    """
    settings = _flatten(_read_yaml(run.config_path)[1], "")
    return {key: value for key, value in settings if not key.startswith(f"{_SECRET_SECTION}.")}


def _read_yaml(path: Path) -> tuple[str, dict[object, object]]:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        tree = yaml.load(text, _Loader)
    except (FileNotFoundError, yaml.YAMLError):
        return "", {}
    return text, tree if isinstance(tree, dict) else {}


def _flatten(tree: Mapping[object, object], prefix: str) -> Iterator[tuple[str, Value]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is None or isinstance(value, bool | int | float | list):
            yield f"{prefix}{key}", value
        else:
            yield f"{prefix}{key}", str(value)


def _as_trial(result: RunResult | None) -> TrialRecord:
    if result is None:
        return TrialRecord(number=0, state="running", params={})
    shared = TrialRecord.model_fields.keys() & RunResult.model_fields.keys() - {"reason"}
    return TrialRecord(
        number=0,
        state="failed" if result.status == "failed" else "complete",
        params={},
        feasible=result.healthy and result.status != "failed",
        reason=result.reason or "; ".join(result.problems) or None,
        **{name: getattr(result, name) for name in shared},
    )
