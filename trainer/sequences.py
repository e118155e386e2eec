"""Prompts with their responses, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Tokens = tuple[int, ...]
Observations = tuple[tuple[int, Tokens], ...]
"""What the model read during one response: after how many of its own tokens, and what."""


@dataclass(frozen=True)
class Sequences:
    """One row for each response. Equal prompts in neighbouring rows may share their work.

    The tensors hold only tokens that the policy chose. Observations join them for a pass over a
    model and nowhere else, so no loss, advantage or length can count one.
    """

    prompts: tuple[Tokens, ...]
    responses_BT: Tensor
    """Padded on the right. The end-of-text token belongs to the response."""
    mask_BT: Tensor
    """True where `responses_BT` holds a real token. Every row has at least one."""
    observations: tuple[Observations, ...] = ()
    """For each row, or empty if no row has any."""

    def __len__(self) -> int:
        return len(self.prompts)

    def select(self, rows: Sequence[int]) -> "Sequences":
        index = list(rows)
        prompts = tuple(self.prompts[row] for row in index)
        observations = self.observations and tuple(self.observations[row] for row in index)
        return Sequences(prompts, self.responses_BT[index], self.mask_BT[index], observations)

    @property
    def lengths(self) -> list[int]:
        """Of all that a model reads in each row."""
        read = [sum(len(tokens) for _, tokens in own) for own in self.observations]
        parts = map(len, self.prompts), self.mask_BT.sum(1).tolist(), read or [0] * len(self)
        return list(map(sum, zip(*parts, strict=True)))

    def interleaved(self) -> tuple["Sequences", Tensor]:
        """With the observations inside the responses; and which of those tokens were chosen."""
        rows, chosen_N = [], list[bool]()
        for tokens, observations in zip(unpadded(self), self.observations, strict=True):
            row, start = list[int](), 0
            for end, read in (*observations, (len(tokens), ())):
                row += [*tokens[start:end], *read]
                chosen_N += [True] * (end - start) + [False] * len(read)
                start = end
            rows.append(row)
        return from_tokens(self.prompts, rows), torch.tensor(chosen_N)


@dataclass(frozen=True)
class Sampled:
    """Responses, with what the sampler knew when it drew them. Padding holds zeros."""

    sequences: Sequences
    logprobs_BT: Tensor
    entropy_BT: Tensor | None
    """`None` from an engine that does not report it."""
    ended_B: Tensor
    """False where the length limit cut the response off."""


def unpadded(sequences: Sequences) -> list[list[int]]:
    """Each response's tokens."""
    rows = zip(sequences.responses_BT.tolist(), sequences.mask_BT.sum(1).tolist(), strict=True)
    return [tokens[:length] for tokens, length in rows]


def from_tokens(prompts: Sequence[Tokens], responses: Sequence[Sequence[int]]) -> Sequences:
    width = max(map(len, responses))
    padded_BT = torch.tensor([[*tokens, *[-1] * (width - len(tokens))] for tokens in responses])
    return Sequences(tuple(prompts), padded_BT.clamp(min=0), padded_BT >= 0)


def by_token(rows: Sequence[Sequence[float]], mask_BT: Tensor) -> Tensor:
    """A number for each real token, with zeros on padding."""
    values_N = torch.tensor([value for row in rows for value in row], dtype=torch.float32)
    return torch.zeros(mask_BT.shape).masked_scatter_(mask_BT, values_N)
