"""Which prompts a model has been trained on, and which have been held out from it. As hashes."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from trainer.data.compact import Examples
from trainer.errors import InputError

_FILE = ".prompts.npz"
_none = partial(np.empty, 0, np.uint64)


@dataclass(frozen=True, eq=False)
class History:
    trained: np.ndarray = field(default_factory=_none)
    val: np.ndarray = field(default_factory=_none)
    test: np.ndarray = field(default_factory=_none)

    @classmethod
    def read(cls, *folders: Path) -> Self:
        """Of all the files that `files` finds."""
        history = cls()
        for file in cls.files(*folders):
            try:
                with np.load(file) as saved:
                    history = history.adding(**saved)
            except (ValueError, EOFError, BadZipFile):
                raise InputError(f"{file} is damaged; put back a sound copy") from None
        return history

    @staticmethod
    def files(*folders: Path) -> list[Path]:
        """Each folder is a saved model or a checkpoint, or a run that stands for its model."""
        places = [place / _FILE for one in folders for place in (one, one / "model")]
        return [file for file in places if file.is_file()]

    def write(self, folder: Path) -> None:
        np.savez(folder / _FILE, **vars(self))

    def adding(self, **marks: np.ndarray) -> Self:
        return replace(self, **{k: np.union1d(getattr(self, k), v) for k, v in marks.items()})


def marks(rows: Examples) -> np.ndarray:
    """Two for each row. Either tells the prompt again, under another template or system prompt."""
    return np.array([rows.hashes, rows.readings], np.uint64).T
