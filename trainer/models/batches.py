"""Dividing rows into micro-batches that fit a budget of tokens, and padding them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.models.config import MICRO_BATCH_TOKENS, ModelConfig
from trainer.models.placement import DevicePlacement
from trainer.sequences import Sequences, Tokens


def token_budget(config: ModelConfig, placement: DevicePlacement) -> int:
    return config.max_tokens or MICRO_BATCH_TOKENS[placement.device.type]


def micro_batches(sequences: Sequences, max_tokens: int) -> list[range]:
    """Consecutive runs of rows, for `Sequences.select`. A row over the budget goes alone."""
    return split_rows(sequences.lengths, max_tokens)


def split_rows(lengths: Sequence[int], max_tokens: int, max_rows: float = math.inf) -> list[range]:
    """Rows are counted at the length of the longest beside them, as attention pads them."""
    batches, start, longest = [], 0, 0
    for row, length in enumerate(lengths):
        longest = max(longest, length)
        if row > start and ((row - start + 1) * longest > max_tokens or row - start >= max_rows):
            batches.append(range(start, row))
            start, longest = row, length
    if lengths:
        batches.append(range(start, len(lengths)))
    return batches


def left_padded(rows: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids, and the mask of the real ones."""
    width = max(map(len, rows))
    tokens_BL = torch.tensor([(-1,) * (width - len(row)) + tuple(row) for row in rows]).to(device)
    return tokens_BL.clamp(min=0), tokens_BL >= 0
