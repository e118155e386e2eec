"""Where a response ends: at a stop token, or at the token that completes a stop string."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from trainer.episodes.episode import Turn

Decode = Callable[[Sequence[Sequence[int]]], list[str]]


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    decode: Decode

    def found(self, tokens_BT: Tensor, lengths: Sequence[int], new: int) -> list[bool]:
        """Whether each row's `new` latest tokens complete a string, so that an engine may drop it.

        Only the ends are decoded. It is `cut` that decides where a response ends.
        """
        # At worst each byte of a string is a token.
        reach = new + max(len(string.encode()) for string in self.strings)
        rows = zip(tokens_BT.cpu().numpy(), lengths, strict=True)
        ends = [row[max(length - reach, 0) : length].tolist() for row, length in rows]
        return [self._holds(text) for text in self.decode(ends)]

    def cut(self, turns: Sequence[Turn]) -> list[Turn]:
        """The token that completes a string belongs to the response, as a stop token does."""
        pairs = zip(turns, self.decode([turn.tokens for turn in turns]), strict=True)
        return [self._shortest(turn) if self._holds(text) else turn for turn, text in pairs]

    def _shortest(self, turn: Turn) -> Turn:
        def stops(length: int) -> bool:
            return self._holds(self.decode([turn.tokens[:length]])[0])

        length = bisect_left(range(len(turn.tokens)), True, key=stops)
        return replace(turn.within(length), ended=True)

    def _holds(self, text: str) -> bool:
        return any(string in text for string in self.strings)


def is_stop(tokens: Tensor, stop_tokens: Tensor) -> Tensor:
    """`torch.isin` may sort, and so wait for the device."""
    return (tokens.unsqueeze(-1) == stop_tokens).any(-1)
