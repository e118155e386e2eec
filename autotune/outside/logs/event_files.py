"""The scalars in TensorBoard's event files."""

from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

_LONGEST_EVENT = 1 << 20


def scalars(path: Path) -> Iterator[tuple[int, str, float]]:
    """Each with its step and its tag."""
    for event in _events(path):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield event.step, value.tag, value.simple_value
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                from tensorboard.util.tensor_util import make_ndarray  # Slow: it imports NumPy.

                if (scalar := make_ndarray(value.tensor)).dtype.kind == "f":
                    yield event.step, value.tag, float(scalar)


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
