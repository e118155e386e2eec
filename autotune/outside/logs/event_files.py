"""The scalars in TensorBoard's event files."""

import heapq
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from autotune.outside.logs.log_format import LogRow

_LONGEST_EVENT = 1 << 20


def event_rows(files: list[Path]) -> Iterator[LogRow]:
    """A row for each step, file by file. A file's name starts with the time of its launch."""
    for path in sorted(files):
        for step, group in groupby(_in_order(path), key=lambda scalar: scalar[0]):
            yield LogRow({tag: value for _, tag, value in group}, step)


def _in_order(path: Path) -> Iterator[tuple[int, str, float]]:
    """Some writers log one tag's whole curve before the next, so nearby events are sorted."""
    waiting: list[tuple[int, str, float]] = []
    for event in _events(path):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                heapq.heappush(waiting, (event.step, value.tag, value.simple_value))
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                from tensorboard.util.tensor_util import make_ndarray  # Slow: it imports NumPy.

                if (scalar := make_ndarray(value.tensor)).dtype.kind == "f":
                    heapq.heappush(waiting, (event.step, value.tag, float(scalar)))
        while len(waiting) > 200_000:
            yield heapq.heappop(waiting)
    yield from sorted(waiting)


def _events(path: Path) -> Iterator[Event]:
    # TensorBoard's `EventFileLoader` sums its checksums in Python, which made a 2.5 MB file take
    # 2.9 s instead of 0.6. So only the frame is ours: length (8 bytes), checksum, data, checksum.
    with path.open("rb") as stream:
        while 0 < (length := int.from_bytes(stream.read(12)[:8], "little")) <= 1 << 40:
            if length > _LONGEST_EVENT:
                stream.seek(length + 4, 1)
            elif len(data := stream.read(length + 4)) == length + 4:
                try:
                    yield Event.FromString(data[:length])
                except DecodeError:
                    return
