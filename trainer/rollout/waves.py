"""Sampling in waves: a batch of rows starts together, and rows are dropped as they end."""

import torch
from torch import Tensor

from trainer.rollout.decoders import Decoder
from trainer.rollout.draw import Draw, Drawn
from trainer.rollout.request import Request
from trainer.rollout.stops import is_stop

# Tokens between looks at which rows have ended. On a GPU, each look waits for it.
LOOK_EVERY = {"cpu": 1, "cuda": 16}
# Ended rows are dropped once they are this share of the batch, as that copies the cache.
_DROP_SHARE = 0.125


def run_wave(
    decoder: Decoder, draw: Draw, stop_tokens: Tensor, request: Request, out: Drawn
) -> None:
    """Fill `out`. What a row holds after its end means nothing."""
    prompts, uniforms_BT, drawing = request.prompts, request.uniforms_BT, request.drawing
    steps, device = uniforms_BT.shape[1], uniforms_BT.device
    look_every = LOOK_EVERY[device.type]
    # Of the b rows that are still fed.
    cell_b = torch.arange(len(prompts), device=device) * steps
    ended_b = torch.zeros_like(cell_b, dtype=torch.bool)
    hidden_bH = decoder.start(request, steps - 1)
    for done in range(1, steps + 1):
        uniforms_b = uniforms_BT.take(cell_b)
        drawn = draw(hidden_bH, uniforms_b, drawing)
        for table_BT, column_b in zip(out, drawn, strict=True):
            table_BT.view(-1).index_copy_(0, cell_b, column_b)
        if done == steps:
            break
        cell_b, tokens_b = cell_b + 1, drawn.tokens
        ended_b |= is_stop(tokens_b, stop_tokens)
        if done % look_every == 0:
            if request.strings:
                tokens_bT = out.tokens[cell_b // steps]
                found = request.strings.found(tokens_bT, [done] * len(cell_b), look_every)
                ended_b |= torch.tensor(found, device=device)
            ended = int(ended_b.sum())
            if ended == len(ended_b):
                break
            if ended >= _DROP_SHARE * len(ended_b):
                rows = (~ended_b).nonzero()[:, 0]
                decoder.keep(rows)
                cell_b, tokens_b, ended_b = cell_b[rows], tokens_b[rows], ended_b[rows]
        hidden_bH = decoder.step(tokens_b)
    if request.pasts:
        decoder.keep(torch.zeros(0, dtype=torch.long))
