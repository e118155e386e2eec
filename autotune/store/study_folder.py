"""One study's folder: its manifest, a run folder for each trial, and the answer."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from autotune.store import files
from autotune.store.files import Entry
from autotune.store.run_folder import RunFolder
from autotune.store.study_records import Confirmation, Generations, Manifest, Spent, TrialRecord
from trainer.errors import InputError


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    journal_path = Entry("optuna.journal")
    best_path = Entry("best.yaml")
    log_path = Entry("sweep.log")
    """What libraries print, kept off the terminal."""
    scratch_path = Entry(".ray")
    """Ray Tune's own files while a sweep runs on a cluster. Nothing reads them back."""
    _manifest_path = Entry("study.json")
    _confirmation_path = Entry("confirmation.json")

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    def run(self, number: int) -> RunFolder:
        return RunFolder(self.path / "trials" / f"{number:03d}")

    def rerun(self, name: str) -> RunFolder:
        return RunFolder(self.path / "reruns" / name)

    def reruns(self) -> list[RunFolder]:
        """The confirmation runs that have started. A name begins with its trial's number."""
        folders = map(RunFolder, sorted(self.path.glob("reruns/*")))
        return [folder for folder in folders if folder.exists()]

    def write_manifest(self, manifest: Manifest) -> None:
        files.write_record(self._manifest_path, manifest)

    def read_manifest(self) -> Manifest:
        manifest = files.read_record(self._manifest_path, Manifest)
        if manifest is None:
            raise InputError(f"{self.path} is not a study: it has no {self._manifest_path.name}")
        return manifest

    def write_trial(self, trial: TrialRecord) -> None:
        files.write_record(self.run(trial.number).path / "trial.json", trial)

    def read_trials(self) -> list[TrialRecord]:
        paths = self.path.joinpath("trials").glob("*/trial.json")
        trials = (files.read_record(path, TrialRecord) for path in paths)
        return sorted((trial for trial in trials if trial), key=lambda trial: trial.number)

    def has_work(self) -> bool:
        return any(self.run(trial.number).last_step() for trial in self.read_trials())

    def write_spent(self, spent: Spent) -> None:
        files.write_record(self.path / "spent.json", spent)

    def read_spent(self) -> Spent:
        return files.read_record(self.path / "spent.json", Spent) or Spent()

    def write_generations(self, generations: Generations) -> None:
        files.write_record(self.path / "generations.json", generations)

    def read_generations(self) -> Generations:
        return files.read_record(self.path / "generations.json", Generations) or Generations()

    def clear(self) -> None:
        """Forget every trial."""
        for trial in self.read_trials():
            shutil.rmtree(self.run(trial.number).path)
        for name in ("optuna.journal", "generations.json", "spent.json", "mlflow.db"):
            self.path.joinpath(name).unlink(missing_ok=True)

    def write_best(self, text: str | None) -> None:
        if text is None:
            self.best_path.unlink(missing_ok=True)
        else:
            files.write_atomic(self.best_path, text)

    def drop_confirmation(self) -> None:
        self._confirmation_path.unlink(missing_ok=True)

    def write_confirmation(self, confirmation: Confirmation) -> None:
        files.write_record(self._confirmation_path, confirmation)

    def read_confirmation(self) -> Confirmation | None:
        return files.read_record(self._confirmation_path, Confirmation)


def open_folder(path: Path) -> StudyFolder | RunFolder:
    """Whichever kind of folder `path` is."""
    for folder in (StudyFolder(path), RunFolder(path)):
        if folder.exists():
            return folder
    if not path.exists():
        raise InputError(f"{path} does not exist")
    raise InputError(f"{path} is neither a study nor a run: it has no study.json or config.yaml")
