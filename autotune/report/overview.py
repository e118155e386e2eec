"""A study or a single run, read into one shape: a single run is a study of one trial."""

import math
import os
from dataclasses import dataclass

from autotune.judge.ranking import best_trial
from autotune.process.redaction import hide
from autotune.report.configs import read_settings, shareable
from autotune.store.lock import is_locked
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Confirmation, Manifest, Rerun, TrialRecord

Folder = StudyFolder | RunFolder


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
    def damaged(self) -> list[str]:
        """The files of a study that could not be read, and are left out."""
        for trial in self.ended if self.folder.damaged is not None else ():
            self.run(trial).read_result()
        return [os.path.relpath(file, self.folder.path) for file in self.folder.damaged or ()]

    @property
    def accepted(self) -> list[str]:
        """A sentence for each change of data, model or code that was let through."""
        return recorded.accepted if (recorded := self.folder.read_inputs()) else []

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

    def rerun(self, trial: TrialRecord, *, settled: bool = False) -> Rerun | None:
        reruns = self.confirmation.reruns if self.confirmation else []
        return next((r for r in reruns if r.number == trial.number and r.settled == settled), None)

    def test_score(self, trial: TrialRecord) -> float | None:
        """The mean over fresh seeds where there is one: a trial's own seed may have been lucky."""
        return rerun.mean if (rerun := self.rerun(trial)) else trial.test_score

    def rank(self, trial: TrialRecord) -> tuple[bool, bool, bool, float]:
        """Orders a table: the best, the running, the healthy and the rest, each by score."""
        best = self.best is not None and trial.number == self.best.number
        score = -math.inf if trial.merit is None else trial.merit
        return not best, trial.state != "running", outcome(trial) != "healthy", -score

    def label(self, trial: TrialRecord) -> str:
        if self.manifest is None:
            return "the run"
        kind = trial.baseline or "chosen" * trial.chosen
        return f"trial {trial.number}" + f" ({kind})" * bool(kind)


def read_overview(folder: Folder) -> Overview:
    """Without secrets. The settings are read first, so that theirs are known in any other text."""
    if isinstance(folder, RunFolder):
        read_settings(folder)
        trial = TrialRecord(number=0, state="running", params={})
        if result := folder.read_result():
            trial = trial.ended(result)
        best = trial if trial.feasible else None
        return Overview(folder, folder.path.resolve().name, [trial], best)
    folder = folder.forgiving()
    manifest = shareable(folder.read_manifest())
    trials = [t.model_copy(update={"params": hide(t.params)}) for t in folder.read_trials()]
    confirmation = folder.read_confirmation()
    best = best_trial(trials, confirmation)
    return Overview(folder, manifest.name, trials, best, manifest, confirmation)


def outcome(trial: TrialRecord) -> str:
    """One word or two for how a trial stands."""
    if trial.state != "complete":
        return trial.state
    if trial.superseded:
        return "superseded"
    if not trial.healthy:
        return "unhealthy"
    return "healthy" if trial.feasible else "over budget"
