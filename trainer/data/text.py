"""Opens a user's text file: compressed or not, in any usual encoding, with any line ends."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet
from xopen import xopen

from trainer.errors import InputError

Notify = Callable[[str], object]
_log = logging.getLogger(__name__)
_HEAD_BYTES = 65536
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Offered every code page, chardet takes Windows-1252 with a few `€` or `°` for Russian or Thai.
_CODE_PAGES = ("cp1252", "cp1251", "gb18030", "big5", "cp932", "cp949")
_DOCUMENTS = (
    "application/pdf",
    "application/zip",
    "application/vnd.apache",
    "application/vnd.open",
)


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open `path`, unpacking gzip, bzip2, xz or zstd."""
    try:
        file = io.FileIO(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {str(error.strerror).lower()}") from None
    file.name = ""  # xopen would believe a `.gz` that a browser has already unpacked.
    with io.BufferedReader(file) as packed, xopen(packed, "rb", threads=0) as unpacked:
        yield io.BufferedReader(_NamesDamage(unpacked, path), _HEAD_BYTES)


@contextmanager
def open_text(
    path: Path, *, errors: str = "strict", notify: Notify = _log.warning
) -> Iterator[io.TextIOWrapper]:
    """Stream `path` with `\\n` line ends. `notify` is told of an encoding that is not UTF-8."""
    with open_bytes(path) as binary:
        head = binary.peek()
        offered = _UNICODE if _is_mostly_utf8(head) else _UNICODE + _CODE_PAGES
        found = chardet.detect(
            head, include_encodings=offered, no_match_encoding="utf-8", compat_names=False
        )
        if (found["mime_type"] or "").startswith(_DOCUMENTS):
            raise InputError(f"{path}: this is not text, but {found['mime_type']}")
        encoding = found["encoding"] or "utf-8"
        if not encoding.startswith("utf-8"):
            name = encoding.upper().replace("CP125", "Windows-125")
            notify(f"Read {path} as {name}. If its text looks wrong, save it as UTF-8.")
        try:
            yield io.TextIOWrapper(binary, encoding, errors)
        except UnicodeDecodeError:
            with open_text(path, errors="replace", notify=len) as stream:
                line = next((n for n, text in enumerate(stream, 1) if "\ufffd" in text), 1)
            raise InputError(f"{path}:{line}: not {encoding} text; save it as UTF-8") from None


def _is_mostly_utf8(head: bytes) -> bool:
    """Any bytes are valid in a code page, so chardet would take damaged UTF-8 for one."""
    text = head.decode(errors="replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


class _NamesDamage(io.RawIOBase):
    def __init__(self, stream: Any, path: Path) -> None:
        self._stream, self._path = stream, path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._stream.readinto(buffer))
        except Exception as error:  # Each decompressor has error types of its own.
            raise InputError(f"{self._path}: the file is damaged or cut short ({error})") from None
