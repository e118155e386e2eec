"""Prompts with their responses, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Sequences:
    """One row for each response. Equal prompts in neighbouring rows may share their work."""

    prompts: tuple[Tokens, ...]
    responses_BT: Tensor
    """Padded on the right. The end-of-text token belongs to the response."""
    mask_BT: Tensor
    """True where `responses_BT` holds a real token. Every row has at least one."""

    def __len__(self) -> int:
        return len(self.prompts)

    def select(self, rows: Sequence[int]) -> "Sequences":
        index = list(rows)
        prompts = tuple(self.prompts[row] for row in index)
        return Sequences(prompts, self.responses_BT[index], self.mask_BT[index])


@dataclass(frozen=True)
class Sampled:
    """Responses, with what the sampler knew when it drew them. Padding holds zeros."""

    sequences: Sequences
    logprobs_BT: Tensor
    entropy_BT: Tensor | None
    """`None` from an engine that does not report it."""
    ended_B: Tensor
    """False where the length limit cut the response off."""
