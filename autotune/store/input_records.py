"""`inputs.json`: the data, models and code that a folder's scores were made with."""

from pathlib import Path

from autotune.store import files
from autotune.store.run_records import Record

NAME = "inputs.json"


class Fingerprint(Record):
    digest: str
    """Of the content alone, so it survives a move."""
    name: str
    bytes: int

    def __str__(self) -> str:
        return f"{self.name} ({self.bytes:,} bytes, {self.digest[:8]})"


class Inputs(Record):
    fingerprints: dict[str, Fingerprint]
    """By config key."""
    accepted: list[str] = []
    """A sentence for each change that `accept_changes` let through."""


def read_inputs(folder: Path) -> Inputs | None:
    return files.read_record(folder / NAME, Inputs)


def write_inputs(folder: Path, inputs: Inputs) -> None:
    files.write_record(folder / NAME, inputs)
