"""The native engine: sampling from the policy itself, in batches as large as the device allows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import psutil
import torch

from trainer.episodes.episode import Turn
from trainer.footprint import CPU_WAVE_MICRO_BATCHES, rounded_positions
from trainer.models.backbone import Backbone
from trainer.models.batches import split_rows
from trainer.models.head import Head
from trainer.models.packed.dense import HeldWeights
from trainer.models.packed.trunk import Trunk
from trainer.models.placement import free_gpu_bytes
from trainer.rollout.draw import Drawn, draw_from_states
from trainer.rollout.graphs import Graphs
from trainer.rollout.pasts import forget
from trainer.rollout.request import Request
from trainer.rollout.slots import Capacity, Slots
from trainer.rollout.stops import is_stop
from trainer.rollout.waves import Decoder, PackedDecoder, PlainDecoder, run_wave

# Rows are drawn in groups of no more logits than this.
_MAX_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 27}
# Each logit's float32 copies while a token is drawn, once in a graph's memory and once outside.
_LOGIT_BYTES = 2 * 3 * 4
# The rest is left for the allocator's gaps.
_USABLE_SHARE = 0.9
# The plain path reads its prompts in one pass, which costs more than their cache.
_PLAIN_WAVE_MICRO_BATCHES = 4


class Sampler:
    def __init__(self, backbone: Backbone, head: Head, stop_tokens: Sequence[int]) -> None:
        self.max_rows = math.inf
        """The most responses at a time. It may be lowered, as after a failed allocation."""
        self.rows = 0
        """How many the last call took at a time."""
        self.reserved_bytes = 0.0
        """What the update needs. A GPU's cache is kept between calls only if it leaves this."""
        self.graphs = Graphs()
        self._backbone, self._head, self._placement = backbone, head, backbone.placement
        self._stop_tokens = torch.tensor(stop_tokens, dtype=torch.long).to(self._placement.device)
        self._draw_rows = max(32, _MAX_LOGITS[self._placement.device.type] // head.vocabulary_size)
        self._kept: tuple[Slots, HeldWeights] | None = None

    @torch.no_grad()
    def sample(self, request: Request, max_tokens: int) -> list[Turn]:
        prompts, self.rows = request.prompts, 0
        if not prompts:
            return []
        uniforms_BT = request.uniforms_BT.to(self._placement.device, torch.float32)
        request = replace(request, uniforms_BT=uniforms_BT)
        zeros_BT = torch.zeros_like(uniforms_BT)
        drawn = Drawn(zeros_BT.long(), zeros_BT.clone(), zeros_BT)
        trunk = self._backbone.decoding_trunk()
        if request.pasts and not (trunk and self._has_room_for_pasts(request)):
            forget(request.pasts)
            request = replace(request, pasts=())
        if trunk and uniforms_BT.is_cuda:
            self._in_slots(trunk, request, drawn, max_tokens)
        else:
            self._in_waves(trunk, request, drawn, max_tokens)
        stops_BT = is_stop(drawn.tokens, self._stop_tokens)
        ends_2B = torch.stack([(stops_BT.cumsum(1) == stops_BT).sum(1), stops_BT.any(1)])
        rows = zip(*(table.tolist() for table in drawn), *ends_2B.tolist(), strict=True)
        turns = [
            Turn(tokens[:end], logprobs[:end], entropy[:end], bool(ended))
            for tokens, logprobs, entropy, end, ended in rows
        ]
        turns = request.strings.cut(turns) if request.strings else turns
        # A turn's last token is drawn, but never read.
        for past, prompt, turn in zip(request.pasts, prompts, turns, strict=False):
            past.cut(len(prompt) + len(turn.tokens) - 1)
        return turns

    def release(self) -> bool:
        """Give back the cache, the graphs and the copy of the weights. False if none were kept."""
        self.graphs.clear()
        kept, self._kept = self._kept, None
        return kept is not None

    def _in_waves(self, trunk: Trunk | None, request: Request, out: Drawn, max_tokens: int) -> None:
        prompts, uniforms_BT = request.prompts, request.uniforms_BT
        steps, longest = uniforms_BT.shape[1], max(map(len, prompts))
        micro_batches = CPU_WAVE_MICRO_BATCHES if trunk else _PLAIN_WAVE_MICRO_BATCHES
        budget = max_tokens * micro_batches
        if uniforms_BT.is_cuda and (shape := self._backbone.shape):
            width, positions = self._placement.dtype.itemsize, longest + steps
            # A layer's cache is copied as it grows, and the prompts' mask is square.
            cache = shape.cache_bytes(positions, width) * (shape.layers + 2) // shape.layers
            row_bytes = cache + shape.layer_bytes(longest, width) + (1 + width) * longest**2
            budget = positions * self._rows_within(self._room(), row_bytes)
        batches = split_rows([len(prompt) + steps for prompt in prompts], budget, self.max_rows)
        self.rows, rows = max(map(len, batches)), len(batches[0])
        decoder: Decoder = PlainDecoder(self._backbone)
        if trunk:
            decoder = PackedDecoder(trunk, self._placement, rows, max_tokens)
        drawn_rows, dtype = min(rows, self._draw_rows), self._placement.dtype
        logits = self._head.fixed(lambda layer: layer.fixed(drawn_rows, dtype))
        draw = partial(draw_from_states, logits, self._draw_rows)
        for batch in batches:
            part = slice(batch.start, batch.stop)
            own = Drawn(*(table[part] for table in out))
            run_wave(decoder, draw, self._stop_tokens, request.select(part), own)

    def _in_slots(self, trunk: Trunk, request: Request, out: Drawn, max_tokens: int) -> None:
        prompts, uniforms_BT = request.prompts, request.uniforms_BT
        steps, rows = uniforms_BT.shape[1], int(min(len(prompts), self.max_rows))
        wanted = Capacity(rows, rounded_positions(max(map(len, prompts)) + steps), steps)
        if self._kept:  # Training and validation take turns, and one cache is to serve both.
            had = self._kept[0].capacity
            rows, positions = max(wanted.rows, had.rows), max(wanted.positions, had.positions)
            wanted = Capacity(rows, positions, wanted.steps)
        keep = False
        try:
            if self._kept and self._kept[0].capacity == wanted:
                self._kept[1].refresh()
                fits = True
            else:
                fits = self._allocate(trunk, wanted, min(max_tokens, sum(map(len, prompts))))
            assert self._kept is not None
            slots = self._kept[0]
            self.rows = min(slots.capacity.rows, len(prompts))
            slots.run(request, out, max_tokens)
            keep = fits
        finally:
            if not keep:
                self.release()

    def _allocate(self, trunk: Trunk, wanted: Capacity, prompt_tokens: int) -> bool:
        """Take as many slots as there is room for. True if that leaves room for the update too."""
        self.release()
        weights, shape = HeldWeights(self._placement.dtype), self._backbone.shape
        assert shape is not None
        trunk = trunk.fixed(weights.hold)
        draw = partial(draw_from_states, self._head.fixed(weights.hold), self._draw_rows)
        width = self._placement.dtype.itemsize
        # Responses that change slots are copied a layer at a time.
        cache = shape.cache_bytes(wanted.positions, width) * (4 * shape.layers + 1)
        row_bytes = cache // (4 * shape.layers) + shape.layer_bytes(2, width)
        row_bytes += 8 * wanted.positions + 20 * wanted.steps  # The mask, and what is drawn.
        room = self._room() - shape.layer_bytes(prompt_tokens, width)
        self.rows = min(wanted.rows, self._rows_within(room, row_bytes))
        sizes = replace(wanted, rows=self.rows), self._head.hidden_size
        slots = Slots(trunk, draw, self._stop_tokens, self._placement, *sizes, self.graphs)
        self._kept = slots, weights
        beside_update = self._rows_within(max(room - self.reserved_bytes, 0), row_bytes)
        return room > self.reserved_bytes and beside_update >= wanted.rows

    def _has_room_for_pasts(self, request: Request) -> bool:
        """They may take half of what is free. Without them, each turn reads its history again."""
        shape, steps = self._backbone.shape, request.uniforms_BT.shape[1]
        assert shape is not None
        tokens = sum(len(prompt) + steps for prompt in request.prompts)
        free = self._room() if request.uniforms_BT.is_cuda else psutil.virtual_memory().available
        return shape.cache_bytes(tokens, self._placement.dtype.itemsize) < free / 2

    def _room(self) -> float:
        return _USABLE_SHARE * free_gpu_bytes(self._placement.device)

    def _rows_within(self, room: float, row_bytes: int) -> int:
        """Only one group of rows holds its logits at a time."""
        logits = _LOGIT_BYTES * self._head.vocabulary_size
        few, many = room // (row_bytes + logits), (room - self._draw_rows * logits) // row_bytes
        return int(max(few, many, 1))
