"""The plain path: any causal model, through its own forward pass, on padded rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainer.sequences import Sequences, Tokens


def left_padded(rows: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids, and the mask of the real ones."""
    width = max(map(len, rows))
    tokens_BL = torch.tensor([(-1,) * (width - len(row)) + tuple(row) for row in rows]).to(device)
    return tokens_BL.clamp(min=0), tokens_BL >= 0


def response_hidden(
    forward: Callable[[Tensor, Tensor], Tensor], sequences: Sequences, device: torch.device
) -> Tensor:
    """The final hidden states that predict each response token, in the mask's order."""
    prompts_BL, prompt_mask_BL = left_padded(sequences.prompts, device)
    width = int(sequences.mask_BT.sum(1).max())
    mask_BT = sequences.mask_BT[:, :width].to(device)
    # A response's last token predicts nothing.
    tokens_BL = torch.cat([prompts_BL, sequences.responses_BT[:, : width - 1].to(device)], 1)
    mask_BL = torch.cat([prompt_mask_BL, mask_BT[:, 1:]], 1)
    return forward(tokens_BL * mask_BL, mask_BL)[:, -width:][mask_BT]
