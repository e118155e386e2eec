"""Reports and exports, which go where the user says, and replace only an earlier one."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from autotune.store import files
from autotune.store.ownership import checksum
from trainer.cache import cache_folder
from trainer.errors import InputError

_REPORT_MARK = '· autotune</title>\n<link rel="icon" href="data:,">'.encode()
_HEAD_BYTES = 2**16


def write_output(out: Path, text: str | Iterable[str]) -> None:
    whole = text if isinstance(text, str) else ""
    refuse_foreign(out, whole)
    try:
        files.write_atomic(out.resolve(), text)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    if _REPORT_MARK not in whole.encode()[:_HEAD_BYTES]:
        with suppress(OSError):
            receipt = _receipt(checksum(out))
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()


def refuse_foreign(out: Path, text: str = "") -> None:
    """Refuse to put `text` in place of a file that is not provably an earlier output."""
    if out.is_dir():
        raise InputError(f"{out} is a folder; name a file in it")
    with suppress(OSError):
        if not out.exists() or (out.is_file() and _can_replace(out, text.encode())):
            return
    raise InputError(
        f"{out} exists, and is not a report or an unedited export of autotune's; name another "
        "file, or remove it"
    )


def _can_replace(out: Path, new: bytes) -> bool:
    with out.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head in (b"", new) or (
        head.lstrip().startswith(b"<!doctype html>") and _REPORT_MARK in head
    ):
        return True
    return _REPORT_MARK not in new[:_HEAD_BYTES] and _receipt(checksum(out)).exists()


def _receipt(digest: str) -> Path:
    """An export can carry no mark: a comment would break `$(cat overrides.txt)`."""
    return cache_folder() / "exports" / digest
