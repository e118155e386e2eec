"""The native engine: sampling responses from the policy itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.models.backbone import Backbone
from trainer.models.batches import split_rows
from trainer.models.head import Head
from trainer.rollout.decoders import Decoder, PackedDecoder, PlainDecoder
from trainer.rollout.draw import Drawn, draw
from trainer.rollout.graphs import Step, capture
from trainer.sequences import Sampled, Sequences, Tokens

# A cached token takes at most about this fraction of the memory of one that is trained on.
_CACHED_PER_TRAINED_TOKEN = 16


@dataclass(frozen=True)
class Pace:
    """How the loop treats a kind of device."""

    check_every: int
    """Tokens between looks at which rows have ended. On a GPU, each look waits for it."""
    drop_share: float
    """Ended rows are dropped once they are this share of the batch, as that copies the cache."""
    max_logits: int
    """Rows are drawn in groups of no more logits than this."""
    capture: Callable[[Step], Step] | None = None


_PACES = {
    "cpu": Pace(check_every=1, drop_share=0.125, max_logits=1 << 21),
    "cuda": Pace(check_every=16, drop_share=0.5, max_logits=1 << 27, capture=capture),
}


class Sampler:
    """Serves one call: it holds a copy of the weights, laid out for decoding."""

    def __init__(
        self,
        backbone: Backbone,
        head: Head,
        stop_tokens: Sequence[int],
        temperature: float,
        greedy: bool,
    ) -> None:
        self._backbone, self._head = backbone, head
        self._temperature, self._greedy = temperature, greedy
        self._device = backbone.placement.device
        self._pace = _PACES[self._device.type]
        self._capture = self._pace.capture if backbone.trunk else None
        self._stop_tokens = torch.tensor(stop_tokens, dtype=torch.long, device=self._device)
        self._draw_rows = max(32, self._pace.max_logits // head.vocabulary_size)

    @torch.no_grad()
    def sample(self, prompts: Sequence[Tokens], uniforms_BT: Tensor, max_tokens: int) -> Sampled:
        steps, device, trunk = uniforms_BT.shape[1], self._device, self._backbone.trunk
        uniforms_BT = uniforms_BT.to(device, torch.float32)
        zeros_BT = torch.zeros_like(uniforms_BT)
        drawn = Drawn(zeros_BT.long(), zeros_BT.clone(), zeros_BT)
        # The plain path reads its prompts in one pass, which costs more than their cache.
        budget = max_tokens * (_CACHED_PER_TRAINED_TOKEN if trunk else 4)
        if batches := split_rows([len(prompt) + steps for prompt in prompts], budget):
            rows, static = len(batches[0]), self._capture is not None
            decoder: Decoder = PlainDecoder(self._backbone)
            if trunk:
                decoder = PackedDecoder(trunk, self._backbone.placement, rows, max_tokens, static)
            self._logits = self._head.fixed(min(rows, self._draw_rows))
            for batch in batches:
                part = slice(batch.start, batch.stop)
                out = Drawn(*(table[part] for table in drawn))
                self._decode(decoder, prompts[part], uniforms_BT[part], out)
        stops_BT = self._is_stop(drawn.tokens)
        mask_BT = stops_BT.cumsum(1) == stops_BT
        tokens_BT, logprobs_BT, entropy_BT = (table.masked_fill(~mask_BT, 0) for table in drawn)
        sequences = Sequences(tuple(prompts), tokens_BT, mask_BT)
        return Sampled(sequences, logprobs_BT, entropy_BT, stops_BT.any(1))

    def _decode(
        self, decoder: Decoder, prompts: Sequence[Tokens], uniforms_BT: Tensor, out: Drawn
    ) -> None:
        """Fill `out`. What a row holds after its first stop token means nothing."""
        steps, pace = uniforms_BT.shape[1], self._pace
        # Of the b rows that are still fed. A step changes these in place, so it can be replayed.
        cell_b = torch.arange(len(prompts), device=self._device) * steps
        tokens_b, ended_b = torch.zeros_like(cell_b), torch.zeros_like(cell_b, dtype=torch.bool)

        def emit(hidden_bH: Tensor) -> None:
            drawn = self._draw(hidden_bH, uniforms_BT.take(cell_b))
            for table_BT, column_b in zip(out, drawn, strict=True):
                table_BT.view(-1).index_copy_(0, cell_b, column_b)
            cell_b.add_(1)
            tokens_b.copy_(drawn.tokens)
            ended_b.logical_or_(self._is_stop(tokens_b))

        def step() -> None:
            emit(decoder.step(tokens_b))

        emit(decoder.start(prompts, steps - 1))
        replay = None
        for done in range(1, steps):
            if done % pace.check_every == 0:
                ended = int(ended_b.sum())
                if ended == len(ended_b):
                    return
                if ended >= pace.drop_share * len(ended_b):
                    rows = (~ended_b).nonzero()[:, 0]
                    decoder.keep(rows)
                    cell_b, tokens_b, ended_b = cell_b[rows], tokens_b[rows], ended_b[rows]
                    replay = None
            if self._capture and not replay:
                replay = self._capture(step)
            else:
                (replay or step)()

    def _draw(self, hidden_bH: Tensor, uniforms_b: Tensor) -> Drawn:
        groups = -(-len(hidden_bH) // self._draw_rows)
        if groups > 1:
            parts = map(self._draw, hidden_bH.chunk(groups), uniforms_b.chunk(groups))
            return Drawn(*map(torch.cat, zip(*parts, strict=True)))
        return draw(
            self._logits(hidden_bH), None if self._greedy else uniforms_b, self._temperature
        )

    def _is_stop(self, tokens: Tensor) -> Tensor:
        """`torch.isin` may sort, and so wait for the device."""
        return (tokens.unsqueeze(-1) == self._stop_tokens).any(-1)
