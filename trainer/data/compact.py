"""Many examples in little memory: each is kept as bytes, and rebuilt when it is asked for."""

import hashlib
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import overload

from trainer.data.examples import Example, Message, StoredResponse

_PLAIN = [field.name for field in fields(Example) if field.name not in ("messages", "stored")]
_plain_values = attrgetter(*_PLAIN)


class Examples(Sequence[Example]):
    """A row costs its text and about 150 bytes. Selections and sums share their rows."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        self._rows: list[bytes] = []
        self.hashes = array("Q")
        """Of each example's `key`: equal for equal prompts, and in an order that looks random."""
        for example in examples:
            self._rows.append(_packed(example))
            self.hashes.append(text_hash(example.key))
        self.readings = self.hashes[:]
        """Of the text that the model reads, once an `Encoder` has worked that out."""

    @staticmethod
    def of(*parts: Sequence[Example]) -> "Examples":
        """The parts, one after the other."""
        whole = Examples()
        for part in parts:
            packed = part if isinstance(part, Examples) else Examples(part)
            whole._rows += packed._rows
            whole.hashes += packed.hashes
            whole.readings += packed.readings
        return whole

    def select(self, places: Iterable[int]) -> "Examples":
        chosen = Examples()
        for place in places:
            chosen._rows.append(self._rows[place])
            chosen.hashes.append(self.hashes[place])
            chosen.readings.append(self.readings[place])
        return chosen

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Example]:
        return map(_unpacked, self._rows)

    @overload
    def __getitem__(self, place: int) -> Example: ...
    @overload
    def __getitem__(self, place: slice) -> "Examples": ...
    def __getitem__(self, place: int | slice) -> "Example | Examples":
        if isinstance(place, slice):
            return self.select(range(len(self))[place])
        return _unpacked(self._rows[place])


def text_hash(text: str) -> int:
    """Equal for texts that differ only in spacing or letter case."""
    plain = " ".join(text.split()).casefold().encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(plain, digest_size=8).digest())


def _packed(example: Example) -> bytes:
    # Plain tuples pickle several times faster than dataclasses, and without their names. Text that
    # is both a message and a column is written once.
    messages = [(message.role, message.content, message.fields) for message in example.messages]
    stored = [(r.text, r.score, r.logprobs, r.tokens, r.ended) for r in example.stored]
    return pickle.dumps((messages, stored, _plain_values(example)))


def _unpacked(row: bytes) -> Example:
    messages, stored, values = pickle.loads(row)
    return Example(
        messages=tuple([Message(*message) for message in messages]),
        stored=tuple([StoredResponse(*response) for response in stored]),
        **dict(zip(_PLAIN, values, strict=True)),
    )
