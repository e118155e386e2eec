"""Sampling on a GPU: a cache of S slots, each of which takes a new prompt when its response ends.

All that a step reads and writes stays at one address, so it is replayed as a CUDA graph. The host
looks at the slots only now and then. Shapes: b slots in a step, of which it reads l positions.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from trainer.footprint import rounded_positions
from trainer.models.packed.attention import additive
from trainer.models.packed.packing import Ints
from trainer.models.packed.trunk import Trunk
from trainer.models.placement import DevicePlacement
from trainer.rollout.draw import Draw, Drawing, Drawn
from trainer.rollout.graphs import Graphs
from trainer.rollout.pasts import Reader
from trainer.rollout.request import Request
from trainer.rollout.stops import is_stop
from trainer.rollout.waves import LOOK_EVERY

# Each size of step has a graph of its own, so the sizes are few: rows double from
# this, and positions are rounded up.
_FEWEST_ROWS = 16
# Reading prompts is not replayed, and so is worth doing only for this share of the slots at once.
_REFILL_SHARE = 0.125
_FREE = -1


@dataclass(frozen=True)
class Capacity:
    rows: int
    positions: int
    """For a prompt and its response."""
    steps: int


class Slots:
    def __init__(
        self,
        trunk: Trunk,
        draw: Draw,
        stop_tokens: Tensor,
        placement: DevicePlacement,
        capacity: Capacity,
        hidden_size: int,
        graphs: Graphs,
    ) -> None:
        """The weights behind `trunk` and `draw` must stay at one address."""
        self._trunk, self._draw, self._stop_tokens = trunk, draw, stop_tokens
        self.capacity, self._placement, self._graphs = capacity, placement, graphs
        self._device, self._heads = placement.device, trunk.heads
        zeros = partial(torch.zeros, device=self._device)
        rows, dtype = capacity.rows, placement.dtype
        shape = rows, self._heads.keys, capacity.positions, self._heads.size
        self._caches = [[zeros(shape, dtype=dtype) for _ in "kv"] for _ in trunk.blocks]
        self._hidden_SH = zeros(rows, hidden_size)
        self._live_S = zeros(rows, dtype=torch.bool)
        self._prompt_length_S = zeros(rows, dtype=torch.long)
        self._count_S = zeros(rows, dtype=torch.long)
        # A slot whose response has ended goes on writing, to the column after its end.
        table = rows, capacity.steps + 1
        self._uniforms_ST = zeros(table)
        self._drawn = Drawn(zeros(table, dtype=torch.long), zeros(table), zeros(table))

    def run(self, request: Request, out: Drawn, max_tokens: int) -> None:
        """Fill `out`. What a row holds after its end means nothing."""
        prompts, drawing, strings = request.prompts, request.drawing, request.strings
        pasts = request.pasts
        # Masked positions are still multiplied by zero, and ruined weights may have left NaN.
        torch._foreach_zero_(self._state())
        size, steps = self.capacity.rows, self.capacity.steps
        lengths_B = np.array([len(prompt) for prompt in prompts])
        # What the host knows: each slot's row, and each row's tokens at the last look.
        row_S, count_B, started = np.full(size, _FREE), np.zeros_like(lengths_B), 0
        while started < len(prompts) or (row_S != _FREE).any():
            free = np.flatnonzero(row_S == _FREE)[: len(prompts) - started]
            if len(free) and len(free) >= min(_REFILL_SHARE * size, len(prompts) - started):
                new = slice(started, started + len(free))
                self._fill(free, request.select(new), max_tokens)
                row_S[free], started = np.arange(new.start, new.stop), new.stop
            width = self._close_ranks(row_S) if started == len(prompts) else size
            slots = np.flatnonzero(row_S != _FREE)
            rows = row_S[slots]
            tokens = min(LOOK_EVERY["cuda"], int(steps - count_B[rows].min()))
            reach = int((lengths_B + np.minimum(count_B + tokens, steps))[rows].max())
            positions = rounded_positions(reach)
            step = partial(self._step, width, positions, drawing)
            for _ in range(tokens):
                self._graphs.run((width, positions, drawing), step)

            count_S, live_S = torch.stack([self._count_S, self._live_S]).cpu().numpy()
            count_B[rows], ended = count_S[slots], live_S[slots] == 0
            if strings:
                tokens_bT = self._drawn.tokens[self._send(slots)]
                ended |= strings.found(tokens_bT, count_B[rows].tolist(), tokens)
            if ended.any():
                self._empty(slots[ended], rows[ended], out)
                for slot, row in zip(slots[ended], rows[ended], strict=True) if pasts else ():
                    pasts[row].keep(self._caches, slot, slice(lengths_B[row] + count_B[row] - 1))
                row_S[slots[ended]] = _FREE

    def _step(self, width: int, positions: int, drawing: Drawing) -> None:
        """Draw a token from each slot's hidden state, and feed it back."""
        count_b, live_b = self._count_S[:width], self._live_S[:width]
        uniforms_b = self._uniforms_ST[:width].gather(1, count_b[:, None])[:, 0]
        hidden_bH = self._hidden_SH[:width]
        drawn = self._draw(hidden_bH, uniforms_b, drawing)
        for table_ST, column_b in zip(self._drawn, drawn, strict=True):
            table_ST[:width].scatter_(1, count_b[:, None], column_b[:, None])
        position_b = self._prompt_length_S[:width] + count_b
        count_b += live_b
        live_b &= ~is_stop(drawn.tokens, self._stop_tokens) & (count_b < self.capacity.steps)
        position_b *= live_b  # The others' positions may lie past the cache, or the model's table.

        seen_bl = torch.arange(positions, device=self._device) <= position_b[:, None]
        mask_b11l = additive(seen_bl[:, None, None], self._placement.dtype)
        # An ended response writes past all of its own tokens, which a later turn may need.
        slot_b = position_b.masked_fill(~live_b, positions - 1)
        attention = [partial(self._attend, own, slot_b, mask_b11l) for own in self._caches]
        with self._placement.autocast():
            hidden_bH.copy_(self._trunk(drawn.tokens, position_b, attention))

    def _attend(
        self, caches: list[Tensor], position_b: Tensor, mask_b11l: Tensor, qkv_bXD: Tensor
    ) -> Tensor:
        heads, width = self._heads, len(position_b)
        keys, values = (cache[:width, :, : mask_b11l.shape[3]] for cache in caches)
        q, k, v = heads.split(qkv_bXD.to(keys.dtype).unsqueeze(2), 1)
        index = position_b.view(-1, 1, 1, 1).expand_as(k)
        keys.scatter_(2, index, k)
        values.scatter_(2, index, v)
        # The heads that share a key-value head stand in for several queries: no cache is copied.
        queries = q.reshape(width, heads.keys, -1, heads.size)
        return scaled_dot_product_attention(queries, keys, values, mask_b11l).reshape(width, -1)

    def _fill(self, slots: Ints, request: Request, max_tokens: int) -> None:
        prompts, index = request.prompts, self._send(slots)
        reader = Reader(self._trunk, self._placement, self._caches, max_tokens)
        last = reader.read(prompts, request.pasts, slots, np.zeros_like(slots))
        self._hidden_SH[index] = last.float()
        self._prompt_length_S[index] = self._send(np.array(list(map(len, prompts))))
        self._uniforms_ST[index, :-1] = request.uniforms_BT
        self._count_S.index_fill_(0, index, 0)
        self._live_S.index_fill_(0, index, True)

    def _empty(self, slots: Ints, rows: Ints, out: Drawn) -> None:
        slot_b, row_b = self._send(np.stack([slots, rows]))
        for table_BT, table_ST in zip(out, self._drawn, strict=True):
            table_BT[row_b] = table_ST[slot_b, :-1]
        self._live_S.index_fill_(0, slot_b, False)

    def _close_ranks(self, row_S: Ints) -> int:
        """Move the last responses to the front, and return how many slots a step must then take."""
        used = np.flatnonzero(row_S != _FREE)
        width = min(max(1 << (len(used) - 1).bit_length(), _FEWEST_ROWS), len(row_S))
        if len(outside := used[used >= width]):
            inside = np.flatnonzero(row_S == _FREE)[: len(outside)]
            source, target = self._send(np.stack([outside, inside]))
            for tensor in self._state():
                tensor[target] = tensor[source]
            self._live_S.index_fill_(0, source, False)
            row_S[inside], row_S[outside] = row_S[outside], _FREE
        return width

    def _state(self) -> list[Tensor]:
        counters = self._live_S, self._prompt_length_S, self._count_S
        caches = [cache for layer in self._caches for cache in layer]
        return [*caches, self._hidden_SH, *counters, self._uniforms_ST, *self._drawn]

    def _send(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self._device)
