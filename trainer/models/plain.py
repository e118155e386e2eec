"""The plain path: any causal model, through its own forward pass, on padded rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.sequences import Sequences, Tokens


def left_padded(rows: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and the mask of the real ones."""
    width = max(map(len, rows))
    tokens_BL = torch.tensor([(-1,) * (width - len(row)) + tuple(row) for row in rows])
    tokens_BL = tokens_BL.to(device)
    return tokens_BL.clamp(min=0), tokens_BL >= 0


def run_decoder(decoder: nn.Module, tokens_BL: Tensor, mask_BL: Tensor, **options: Any) -> Any:
    """`mask_BL` also covers what a cache holds, so it may be wider than `tokens_BL`."""
    positions_BL = (mask_BL.cumsum(1) - 1).clamp(min=0)[:, -tokens_BL.shape[1] :]
    return decoder(
        input_ids=tokens_BL, attention_mask=mask_BL.long(), position_ids=positions_BL, **options
    )


def response_hidden(decoder: nn.Module, sequences: Sequences, device: torch.device) -> Tensor:
    """The final hidden states that predict each response token, in the mask's order."""
    prompts_BL, prompt_mask_BL = left_padded(sequences.prompts, device)
    width = int(sequences.mask_BT.sum(1).max())
    mask_BT = sequences.mask_BT[:, :width].to(device)
    # A response's last token predicts nothing.
    tokens_BL = torch.cat([prompts_BL, sequences.responses_BT[:, : width - 1].to(device)], 1)
    mask_BL = torch.cat([prompt_mask_BL, mask_BT[:, 1:]], 1)
    hidden_BLH: Tensor = run_decoder(decoder, tokens_BL, mask_BL, use_cache=False)[0]
    return hidden_BLH[:, -width:][mask_BT]
