"""TensorBoard's event files. Only scalars are read, so TensorBoard itself is not needed."""

import heapq
import struct
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from autotune.logs.rows import Row

PATTERN = "*tfevents*"

_LONGEST_EVENT = 1 << 20
_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_FLOAT_TENSOR, _DOUBLE_TENSOR = 1, 2


def event_rows(files: list[Path]) -> Iterator[Row]:
    """A row for each step, file by file. A file's name starts with the time of its launch."""
    for path in sorted(files):
        for step, group in groupby(_in_order(_scalars(path)), key=lambda scalar: scalar[0]):
            yield Row({tag: value for _, tag, value in group}, step)


def _in_order(scalars: Iterator[tuple[int, str, float]]) -> Iterator[tuple[int, str, float]]:
    """Some writers log one tag's whole curve before the next, so nearby events are sorted."""
    waiting: list[tuple[int, str, float]] = []
    for scalar in scalars:
        heapq.heappush(waiting, scalar)
        if len(waiting) > 200_000:
            yield heapq.heappop(waiting)
    yield from sorted(waiting)


def _scalars(path: Path) -> Iterator[tuple[int, str, float]]:
    with path.open("rb") as stream:
        # An event is framed as: length (8 bytes), checksum (4), data, checksum (4).
        while len(frame := stream.read(12)) == 12:
            length = int.from_bytes(frame[:8], "little")
            if length > 1 << 40:
                return
            if length > _LONGEST_EVENT:
                stream.seek(length + 4, 1)
                continue
            data = stream.read(length + 4)
            if len(data) < length + 4:
                return
            try:
                yield from _event(data[:length])
            except (IndexError, struct.error):
                return


def _event(data: bytes) -> Iterator[tuple[int, str, float]]:
    """The field numbers are those of TensorBoard's Event, Summary.Value and TensorProto."""
    event = dict(_fields(data))
    step, summary = event.get(2, 0), event.get(5)
    if not isinstance(step, int) or not isinstance(summary, bytes):
        return
    for _, entry in _fields(summary):
        value = dict(_fields(entry)) if isinstance(entry, bytes) else {}
        tag, simple, tensor = value.get(1), value.get(2), value.get(8)
        if not isinstance(tag, bytes):
            continue
        if isinstance(simple, bytes):
            yield step, tag.decode(errors="replace"), _FLOAT.unpack(simple)[0]
        elif isinstance(tensor, bytes) and (scalar := _tensor(tensor)) is not None:
            yield step, tag.decode(errors="replace"), scalar


def _tensor(data: bytes) -> float | None:
    tensor = dict(_fields(data))
    form = {_FLOAT_TENSOR: _FLOAT, _DOUBLE_TENSOR: _DOUBLE}.get(tensor.get(1))  # type: ignore[arg-type]
    content = tensor.get(4) or tensor.get(5) or tensor.get(6)
    if form and isinstance(content, bytes) and len(content) == form.size:
        return float(form.unpack(content)[0])
    return None


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    """A protobuf message's fields, by number."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        kind = key & 7
        if kind == 0:
            value, at = _varint(data, at)
            yield key >> 3, value
            continue
        size, at = _varint(data, at) if kind == 2 else (8 if kind == 1 else 4, at)
        yield key >> 3, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80 and shift < 70:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1
