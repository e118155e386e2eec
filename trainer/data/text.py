"""Text files as people save them: gzipped or not, in any usual encoding, with any line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from trainer.errors import InputError

_SNIFFED_BYTES = 65536
_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_OTHER_FORMATS = (
    (b"PK\x03\x04", "a zip archive or an Excel workbook; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an old Excel workbook; save it as CSV"),
    (b"PAR1", "a Parquet file, not text"),
    (b"%PDF-", "a PDF file, not text"),
    (b"\xfd7zXZ\x00", "compressed with xz; unpack it, or use gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it, or use gzip"),
)


def sniff_encoding(head: bytes) -> str:
    """The encoding of a file that starts with `head`; Windows-1252 if it is no Unicode."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) / 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    # One proper multi-byte character shows a UTF-8 file with damage, not another encoding.
    if "\ufffd" in text and text.replace("\ufffd", "").isascii() and b"\xef\xbf\xbd" not in head:
        return "cp1252"
    return "utf-8"


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open `path`, unpacking it if it is gzipped, whatever its name says."""
    try:
        buffered = io.BufferedReader(io.FileIO(path), _SNIFFED_BYTES)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    with buffered:
        if not buffered.peek(2).startswith(_GZIP_MAGIC):
            yield buffered
            return
        try:
            yield gzip.GzipFile(fileobj=buffered)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path}: the gzip file is damaged or cut short ({error})") from None


@contextmanager
def open_text(path: Path, *, errors: str = "strict") -> Iterator[TextIO]:
    """Stream `path` as text with `\\n` line ends. Logs may pass `errors="replace"`."""
    with open_bytes(path) as binary:
        head = binary.read(_SNIFFED_BYTES)
        for magic, what in _OTHER_FORMATS:
            if head.startswith(magic):
                raise InputError(f"{path}: this is {what}")
        encoding = sniff_encoding(head)
        binary.seek(0)
        try:
            yield io.TextIOWrapper(binary, encoding, errors)  # type: ignore[type-var]
        except UnicodeDecodeError:
            line = _first_undecodable_line(path)
            raise InputError(f"{path}:{line}: not {encoding} text; save it as UTF-8") from None


def read_text(path: Path) -> str:
    with open_text(path) as stream:
        return stream.read()


def _first_undecodable_line(path: Path) -> int:
    with open_text(path, errors="replace") as stream:
        return next((number for number, line in enumerate(stream, 1) if "\ufffd" in line), 1)
