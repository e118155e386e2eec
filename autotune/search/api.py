"""Sweeps from Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from warnings import warn

from autotune.config.from_python import as_files
from autotune.config.loading import ConfigSource, Overrides
from autotune.judge import ranking
from autotune.process.telemetry import switch_off_telemetry
from autotune.search.sweep import Sweep
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Confirmation, TrialRecord

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class StudyResult:
    """A study as it was when it was read."""

    path: Path
    trials: list[TrialRecord]
    confirmation: Confirmation | None

    @property
    def best(self) -> TrialRecord | None:
        """The winner, whose config is `best.yaml`; `None` if no trial ended healthy."""
        return ranking.best_trial(self.trials, self.confirmation)

    @property
    def pareto_front(self) -> list[TrialRecord]:
        """The trials that no other beats on both score and KL, from the lowest KL up."""
        return ranking.pareto_front(self.trials)

    def frame(self) -> "pandas.DataFrame":
        """A row for each trial, by number, with `params.KEY` and `settled.KEY` columns."""
        import pandas

        frame = pandas.json_normalize([trial.model_dump() for trial in self.trials])
        empty = pandas.DataFrame(columns=list(TrialRecord.model_fields))
        return (frame if self.trials else empty).set_index("number")

    def metrics(self, number: int) -> "pandas.DataFrame":
        """A row for each step of one trial."""
        if number not in (trial.number for trial in self.trials):
            raise KeyError(f"{self.path} has no trial {number}")
        return StudyFolder(self.path).run(number).metrics_frame()


def load_study(path: str | Path) -> StudyResult:
    """Read a study, finished or not."""
    folder = StudyFolder(Path(path)).forgiving()
    folder.read_manifest()
    return StudyResult(folder.path, folder.read_trials(), folder.read_confirmation())


def sweep(
    space: ConfigSource,
    overrides: Overrides = (),
    *,
    study: str | Path | None = None,
    trials: int | None = None,
    budget: str | int | None = None,
    confirm: bool = False,
    preset: str | None = None,
    address: str | None = None,
    progress: bool = False,
    tries: Sequence[str] = (),
) -> StudyResult:
    """Do what `autotune sweep` does, short of the HTML report. Bad input raises `InputError`.

    A Ray that is already running in this process is used, and left running.
    """
    switch_off_telemetry()
    limit = None if budget is None else str(budget)
    folder = None if study is None else Path(study)
    space, overrides = as_files(space), as_files(overrides)
    asked = Sweep(space, overrides, folder, trials, limit, confirm, preset, address, tries)
    placement = asked.check()
    for warning in asked.warnings():
        warn(warning, stacklevel=2)
    asked.run(placement, show_progress=progress)
    return load_study(asked.folder.path)
