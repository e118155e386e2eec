"""One study's folder: its manifest, a run folder for each trial, and the answer."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from autotune.store import files, ownership
from autotune.store.files import Entry
from autotune.store.folder import Folder
from autotune.store.run_folder import RunFolder
from autotune.store.study_records import (
    Chosen,
    Confirmation,
    Generations,
    Manifest,
    Spent,
    TrialRecord,
)
from trainer.cache import FROM_PYTHON
from trainer.errors import InputError

UNREADABLE = "its trial.json is damaged; the next sweep on this folder mends it"


class StudyFolder(Folder):
    journal_path = Entry("optuna.journal")
    best_path = Entry("best.yaml")
    log_path = Entry("sweep.log")
    """What libraries print, kept off the terminal."""
    scratch_path = Entry(".ray")
    """Ray Tune's own files while a sweep runs on a cluster. Nothing reads them back."""
    from_python_path = Entry(FROM_PYTHON)
    stop_path = Entry(".stop")
    """While it is there, `autotune stop` is waiting for the sweep to end."""
    _manifest_path = Entry("study.json")
    _confirmation_path = Entry("confirmation.json")
    _spent_path = Entry("spent.json")
    _generations_path = Entry("generations.json")
    _tries_path = Entry("tries.jsonl")
    _trials_path = Entry("trials")
    _reruns_path = Entry("reruns")

    def exists(self) -> bool:
        return self._manifest_path.is_file()

    def unlisted(self) -> list[str]:
        ours = False
        with suppress(InputError, OSError):
            ours = "format" in self.read_manifest().model_fields_set
        return ownership.unlisted_names(self.path, self.log_path, self.entries() * ours)

    def run(self, number: int) -> RunFolder:
        return RunFolder(self._trials_path / f"{number:03d}", self.damaged)

    def rerun(self, name: str) -> RunFolder:
        return RunFolder(self._reruns_path / name, self.damaged)

    def reruns(self) -> list[RunFolder]:
        """The confirmation runs that have started. A name begins with its trial's number."""
        folders = (self.rerun(path.name) for path in sorted(self._reruns_path.glob("[0-9]*-seed*")))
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
        folders = (path.parent.name for path in self._trials_path.glob("*/trial.json"))
        return [
            self._record(self.run(number).path / "trial.json", TrialRecord)
            or TrialRecord(number=number, state="failed", params={}, reason=UNREADABLE)
            for number in sorted(int(name) for name in folders if name.isdecimal())
        ]

    def has_work(self) -> bool:
        folder = self.forgiving()
        return any(folder.run(trial.number).last_step() for trial in folder.read_trials())

    def add_tries(self, tries: Iterable[Chosen]) -> None:
        """Any process may, also while a sweep runs. Asking twice adds one."""
        for chosen in tries:
            if chosen not in self.read_tries():
                ownership.claim(self, [self._tries_path.name])
                files.append_line(self._tries_path, chosen.model_dump_json())

    def read_tries(self) -> list[Chosen]:
        return self._lines(self._tries_path, Chosen.model_validate_json)

    def ask_to_stop(self) -> None:
        ownership.claim(self, [self.stop_path.name])
        self.stop_path.touch()

    def write_spent(self, spent: Spent) -> None:
        files.write_record(self._spent_path, spent)

    def read_spent(self) -> Spent:
        return self._record(self._spent_path, Spent) or Spent()

    def write_generations(self, generations: Generations) -> None:
        files.write_record(self._generations_path, generations)

    def read_generations(self) -> Generations:
        return self._record(self._generations_path, Generations) or Generations()

    def clear(self) -> None:
        """Forget every trial."""
        for trial in self.read_trials():
            run = self.run(trial.number)
            run.path.joinpath("trial.json").unlink()
            run.discard()
        for path in (self.journal_path, self._generations_path, self._spent_path, self._tries_path):
            path.unlink(missing_ok=True)
        if "mlflow.db" in (ownership.read_list(self.path) or ()):
            self.path.joinpath("mlflow.db").unlink(missing_ok=True)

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
        return self._record(self._confirmation_path, Confirmation)


def open_folder(path: Path) -> StudyFolder | RunFolder:
    """Whichever kind of folder `path` is."""
    for folder in (StudyFolder(path), RunFolder(path)):
        if folder.exists():
            return folder
    if not path.exists():
        raise InputError(f"{path} does not exist")
    raise InputError(f"{path} is neither a study nor a run: it has no study.json or config.yaml")
