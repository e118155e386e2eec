"""Where a response ends: at a stop token, or at the token that completes a stop string."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.sequences import Sampled, Sequences, unpadded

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

    def cut(self, sampled: Sampled) -> Sampled:
        """The token that completes a string belongs to the response, as a stop token does."""
        sequences = sampled.sequences
        responses = unpadded(sequences)
        stopped = [self._holds(text) for text in self.decode(responses)]
        pairs = zip(responses, stopped, strict=True)
        lengths = [self._shortest(tokens) if stops else len(tokens) for tokens, stops in pairs]
        width, device = sequences.mask_BT.shape[1], sequences.mask_BT.device
        after_BT = (torch.arange(width) >= torch.tensor(lengths)[:, None]).to(device)
        return Sampled(
            Sequences(
                sequences.prompts, sequences.responses_BT.masked_fill(after_BT, 0), ~after_BT
            ),
            sampled.logprobs_BT.masked_fill(after_BT, 0),
            None if sampled.entropy_BT is None else sampled.entropy_BT.masked_fill(after_BT, 0),
            sampled.ended_B | torch.tensor(stopped, device=device),
        )

    def _shortest(self, tokens: list[int]) -> int:
        def stops(length: int) -> bool:
            return self._holds(self.decode([tokens[:length]])[0])

        return bisect_left(range(len(tokens)), True, key=stops)

    def _holds(self, text: str) -> bool:
        return any(string in text for string in self.strings)


def is_stop(tokens: Tensor, stop_tokens: Tensor) -> Tensor:
    """`torch.isin` may sort, and so wait for the device."""
    return (tokens.unsqueeze(-1) == stop_tokens).any(-1)
