"""Reading prompts into a cache. An episode keeps its keys and values, and reads only what is new.

Shapes: b rows, each with at most n new tokens, which see the first l slots of a cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from trainer.models.batches import split_rows
from trainer.models.packed.attention import additive
from trainer.models.packed.packing import Ints, Runs, distinct_prompts, pack_texts
from trainer.models.packed.trunk import Attend, Trunk
from trainer.models.placement import DevicePlacement
from trainer.sequences import Tokens

Caches = Sequence[Sequence[Tensor]]
"""For each layer, keys and values of rows × heads × slots × head size."""


@dataclass
class Past:
    states_CKLD: Tensor | None = None
    """Of the first L tokens, from each of the C caches."""

    @property
    def length(self) -> int:
        return 0 if self.states_CKLD is None else self.states_CKLD.shape[2]

    def keep(self, caches: Caches, row: int, slots: slice) -> None:
        self.states_CKLD = torch.stack([one[row, :, slots] for layer in caches for one in layer])

    def cut(self, length: int) -> None:
        """A decoder goes on for a while after a turn has ended."""
        if self.states_CKLD is not None:
            self.states_CKLD = self.states_CKLD[:, :, :length]


def forget(pasts: Sequence[Past]) -> None:
    for past in pasts:
        past.states_CKLD = None


@dataclass(frozen=True)
class Reader:
    trunk: Trunk
    placement: DevicePlacement
    caches: Caches
    max_tokens: int

    def read(
        self, contexts: Sequence[Tokens], pasts: Sequence[Past], rows: Ints, firsts: Ints
    ) -> Tensor:
        """Put each context into its row of the caches, from slot `firsts`; give its last state."""
        if not (pasts and all(past.length for past in pasts)):
            return self._read_afresh(contexts, rows, firsts)
        known = np.array([past.length for past in pasts])
        for past, row, first in zip(pasts, rows.tolist(), firsts.tolist(), strict=True):
            assert past.states_CKLD is not None
            slots = slice(first, first + past.length)
            places = [one[row, :, slots] for layer in self.caches for one in layer]
            torch._foreach_copy_(places, past.states_CKLD.unbind())
        news = [context[count:] for context, count in zip(contexts, known.tolist(), strict=True)]
        batches = split_rows(list(map(len, news)), self.max_tokens)
        parts = (slice(batch.start, batch.stop) for batch in batches)
        return torch.cat([self._read(news[b], known[b], rows[b], firsts[b]) for b in parts])

    def _read_afresh(self, prompts: Sequence[Tokens], rows: Ints, firsts: Ints) -> Tensor:
        """Read each distinct prompt once, and copy its keys and values to all of its rows."""
        texts, groups = distinct_prompts(prompts)
        device, states = self.placement.device, []
        for batch in split_rows(list(map(len, texts)), self.max_tokens):
            some = texts[batch.start : batch.stop]
            packed, read = pack_texts(some, self.trunk.heads, device), Runs.of(list(map(len, some)))
            own = (groups.run >= batch.start) & (groups.run < batch.stop)
            text = groups.run[own] - batch.start
            copies = Runs.of(read.lengths[text])
            sources = read.starts[text][copies.run] + copies.place
            slots = firsts[own][copies.run] + copies.place
            route = torch.from_numpy(np.stack([sources, rows[own][copies.run], slots])).to(device)
            attention = [partial(self._store, c, route, packed.attention) for c in self.caches]
            with self.placement.autocast():
                last = self.trunk(packed.tokens_M, packed.positions_M, attention, packed.wanted)
            states.append(last[torch.from_numpy(text).to(device)])
        return torch.cat(states)

    def _store(
        self, caches: Sequence[Tensor], route: Tensor, attend: Attend, qkv_MXD: Tensor
    ) -> Tensor:
        source, row, slot = route
        for cache, new_MKD in zip(caches, self.trunk.heads.split(qkv_MXD, 1)[1:], strict=True):
            cache[row, :, slot] = new_MKD.to(cache.dtype).index_select(0, source)
        return attend(qkv_MXD)

    def _read(self, news: Sequence[Tokens], known: Ints, rows: Ints, firsts: Ints) -> Tensor:
        runs, heads = Runs.of(list(map(len, news))), self.trunk.heads
        send = partial(torch.as_tensor, device=self.placement.device)
        positions_M = known[runs.run] + runs.place
        slots_M, lanes_bn = firsts[runs.run] + positions_M, runs.padded()
        reach = np.arange(slots_M.max() + 1)
        # A lane's padding is token 0, whose slot may lie before that row's first.
        until_bn1 = np.maximum(slots_M[lanes_bn], firsts[:, None])[..., None]
        seen_b1nl = send(((reach >= firsts[:, None, None]) & (reach <= until_bn1))[:, None])
        mask_b1nl = additive(seen_b1nl, self.placement.dtype)
        row_M, slot_M, row_b, lane_bn = map(send, (rows[runs.run], slots_M, rows, lanes_bn))
        results_M = send(runs.run * lanes_bn.shape[1] + runs.place)

        def attend(caches: Sequence[Tensor], qkv_MXD: Tensor) -> Tensor:
            q_MAD, *new = heads.split(qkv_MXD.to(caches[0].dtype), 1)
            for cache, new_MKD in zip(caches, new, strict=True):
                cache[row_M, :, slot_M] = new_MKD
            keys, values = (cache[:, :, : len(reach)][row_b] for cache in caches)
            queries, shared = q_MAD[lane_bn].transpose(1, 2), heads.keys != heads.queries
            mixed = scaled_dot_product_attention(
                queries, keys, values, mask_b1nl, enable_gqa=shared
            )
            return mixed.transpose(1, 2).reshape(-1, heads.queries * heads.size)[results_M]

        tokens_M, last = np.concatenate(news), runs.starts + runs.lengths - 1
        attention = [partial(attend, caches) for caches in self.caches]
        with self.placement.autocast():
            return self.trunk(send(tokens_M), send(positions_M), attention, send(last))
