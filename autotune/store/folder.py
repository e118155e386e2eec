"""What the folders of a run and of a study share."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self, TypeVar

from autotune.store import files
from autotune.store.run_records import Inputs

T = TypeVar("T")
INPUTS = "inputs.json"
MIRROR_NAMES = (
    *("mlflow.db", "mlflow.db-journal", "mlflow.damaged", "mlartifacts"),
    *("mirror.log", ".mirror-id", ".mirror.lock", ".mlflow.db"),
)


@dataclass(frozen=True)
class Folder:
    path: Path
    damaged: list[str] | None = field(default=None, compare=False)
    """For a reader that shows what it can: damaged files are named here, and raise no error."""

    def forgiving(self) -> Self:
        return type(self)(self.path, damaged=[])

    def entries(self) -> list[str]:
        return [one.name for one in vars(type(self)).values() if isinstance(one, files.Entry)]

    def names(self) -> list[str]:
        """All that may be written in the folder."""
        return [*self.entries(), *MIRROR_NAMES, INPUTS, ".lock", ".holder"]

    def unlisted(self) -> list[str]:
        """The names that are plainly ours in a folder of release 0.1.0, which kept no list."""
        return []

    def read_inputs(self) -> Inputs | None:
        return self._record(self.path / INPUTS, Inputs)

    def write_inputs(self, inputs: Inputs) -> None:
        files.write_record(self.path / INPUTS, inputs)

    def _record(self, path: Path, kind: type[files.RecordT]) -> files.RecordT | None:
        try:
            return files.read_record(path, kind)
        except files.Damaged as error:
            self._leave_out(path, error)
        return None

    def _lines(self, path: Path, parse: Callable[[str], T]) -> list[T]:
        records: list[T] = []
        for number, line in enumerate(files.read_lines(path), start=1):
            try:
                records.append(parse(line))
            except (ValueError, TypeError) as error:
                self._leave_out(path, files.Damaged(f"{path}:{number} is damaged: {error}"))
        return records

    def _leave_out(self, path: Path, error: files.Damaged) -> None:
        if self.damaged is None:
            raise error
        if str(path) not in self.damaged:
            self.damaged.append(str(path))
            _warn_once(path)


@cache
def _warn_once(path: Path) -> None:
    logging.getLogger(__name__).warning("warning: %s is damaged, and is left out", path)
