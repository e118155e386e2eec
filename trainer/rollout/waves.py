"""Sampling in waves: a batch of rows starts together, and rows are dropped as they end."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from trainer.models.backbone import Backbone
from trainer.models.batches import left_padded
from trainer.models.packed.attention import additive
from trainer.models.packed.trunk import Trunk
from trainer.models.placement import DevicePlacement
from trainer.rollout.draw import Draw, Drawn
from trainer.rollout.pasts import Reader
from trainer.rollout.request import Request
from trainer.rollout.stops import is_stop

# Tokens between looks at which rows have ended. On a GPU, each look waits for it.
LOOK_EVERY = {"cpu": 1, "cuda": 16}
# Ended rows are dropped once they are this share of the batch, as that copies the cache.
_DROP_SHARE = 0.125


class PlainDecoder:
    """Through the model's own forward pass and cache."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone

    def start(self, request: Request, steps: int) -> Tensor:
        tokens_BL, self._mask_BL = left_padded(request.prompts, self._backbone.placement.device)
        self._cache: Any = None
        return self._feed(tokens_BL)

    def step(self, tokens_B: Tensor) -> Tensor:
        self._mask_BL = torch.nn.functional.pad(self._mask_BL, (0, 1), value=True)
        return self._feed(tokens_B[:, None])

    def keep(self, rows: Tensor) -> None:
        self._mask_BL = self._mask_BL[rows]
        self._cache.reorder_cache(rows)

    def _feed(self, tokens_BL: Tensor) -> Tensor:
        hidden_BLH: Tensor
        hidden_BLH, self._cache = self._backbone.run_decoder(
            tokens_BL, self._mask_BL, self._cache, use_cache=True
        )
        return hidden_BLH[:, -1]


class PackedDecoder:
    """Through the packed trunk, on a CPU, with a cache allocated once.

    Prompts are aligned on the right, so that all rows write to the same slot.
    """

    def __init__(
        self, trunk: Trunk, placement: DevicePlacement, rows: int, max_tokens: int
    ) -> None:
        self._trunk = trunk
        self._fixed = trunk.with_gates_joined.fixed(
            lambda layer: layer.fixed(rows, placement.dtype)
        )
        self._placement, self._max_tokens = placement, max_tokens

    def start(self, request: Request, steps: int) -> Tensor:
        dtype, heads = self._placement.dtype, self._trunk.heads
        prompts, self._pasts = request.prompts, request.pasts
        lengths = [len(prompt) for prompt in prompts]
        self._filled = max(lengths)
        slots_L = torch.arange(self._filled + steps)
        self._positions_B = torch.tensor(lengths)
        seen_BL = slots_L >= self._filled - self._positions_B[:, None]
        self._mask_B11L = additive(seen_BL[:, None, None], dtype)
        shape = len(prompts), heads.keys, len(slots_L), heads.size
        self._caches = [[torch.empty(shape, dtype=dtype) for _ in "kv"] for _ in self._trunk.blocks]
        # Masked slots are still multiplied by zero, so none may hold NaN.
        torch._foreach_zero_([one[:, :, : self._filled] for own in self._caches for one in own])
        reader = Reader(self._trunk, self._placement, self._caches, self._max_tokens)
        firsts = self._filled - np.array(lengths)
        return reader.read(prompts, self._pasts, np.arange(len(prompts)), firsts)

    def step(self, tokens_B: Tensor) -> Tensor:
        self._filled += 1
        attention = [partial(self._attend, caches) for caches in self._caches]
        with self._placement.autocast():
            hidden_BH = self._fixed(tokens_B, self._positions_B, attention)
        self._positions_B += 1
        return hidden_BH

    def keep(self, rows: Tensor) -> None:
        if self._pasts:
            kept, lengths = rows.tolist(), self._positions_B.tolist()
            for row in {*range(len(lengths))} - {*kept}:
                slots = slice(self._filled - lengths[row], self._filled)
                self._pasts[row].keep(self._caches, row, slots)
            self._pasts = [self._pasts[row] for row in kept]
        self._positions_B, self._mask_B11L = self._positions_B[rows], self._mask_B11L[rows]
        for caches in self._caches:
            caches[:] = [cache.index_select(0, rows) for cache in caches]

    def _attend(self, caches: list[Tensor], qkv_BXD: Tensor) -> Tensor:
        heads, rows, used = self._trunk.heads, qkv_BXD.shape[0], self._filled
        keys, values, mask = (
            caches[0][:, :, :used],
            caches[1][:, :, :used],
            self._mask_B11L[..., :used],
        )
        q, keys[:, :, -1], values[:, :, -1] = heads.split(qkv_BXD.to(keys.dtype), 1)
        # The heads that share a key-value head stand in for several queries: no cache is copied.
        queries = q.reshape(rows, heads.keys, -1, heads.size)
        return scaled_dot_product_attention(queries, keys, values, mask).reshape(rows, -1)


Decoder = PlainDecoder | PackedDecoder
"""`start` reads the prompts and makes room for `steps` more tokens; it and `step` return the state
that predicts each row's next token. `keep` drops every other row, and fills in its `Past`."""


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
