"""Frozen sequence-classification models, as reward models use them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.models.batches import split_rows, token_budget
from trainer.models.config import ModelConfig
from trainer.models.loading import load_config, load_frozen
from trainer.models.packed.agreement import probe_tokens, trusted
from trainer.models.packed.families import describe
from trainer.models.packed.packing import pack_texts
from trainer.models.packed.trunk import Trunk
from trainer.models.placement import place
from trainer.sequences import Tokens


class Classifier:
    def __init__(self, config: ModelConfig, path: str) -> None:
        self._placement = place(config, load_config(path))
        self.max_tokens = token_budget(config, self._placement)
        self.model: Any = load_frozen(path, "classifier", self._placement)
        self._pad_token: int | None = self.model.config.get_text_config().pad_token_id
        trunk = describe(self.model.base_model) if config.fast_path else None
        self._trunk = trusted(trunk, self.model, self._placement, self._both_ways)

    @torch.no_grad()
    def logits(self, rows: Sequence[Tokens]) -> Tensor:
        """Float32, on the host: what the model gives for each row of token ids by itself."""
        # Equal texts are common once a policy is confident, and similar lengths pad least.
        texts = sorted(set(map(tuple, rows)), key=lambda text: (len(text), text))
        parts = [torch.zeros(0, self.model.config.num_labels)]
        for batch in split_rows([len(text) for text in texts], self.max_tokens):
            some = texts[batch.start : batch.stop]
            logits = self._packed(self._trunk, some) if self._trunk else self._plain(some)
            parts.append(logits.float().cpu())
        places = {text: place for place, text in enumerate(texts)}
        return torch.cat(parts)[[places[tuple(row)] for row in rows]]

    def _packed(self, trunk: Trunk, texts: Sequence[Tokens]) -> Tensor:
        model, causal = self.model, hasattr(self.model, "score")
        if causal:
            texts = [self._without_trailing_pads(text) for text in texts]
        packed = pack_texts(texts, trunk.heads, self._placement.device, causal=causal)
        with self._placement.autocast():
            pooled = trunk(packed.tokens_M, packed.positions_M, packed.attention, packed.wanted)
            if causal:
                return torch.as_tensor(model.score(pooled))
            return torch.as_tensor(model.classifier(model.pre_classifier(pooled).relu()))

    def _plain(self, texts: Sequence[Tokens]) -> Tensor:
        if self._pad_token is None and len(texts) > 1:
            # Without a padding token, a decoder cannot find the end of each row.
            return torch.cat([self._plain([text]) for text in texts])
        rows = [torch.tensor(text, device=self._placement.device) for text in texts]
        tokens_BL = pad_sequence(rows, batch_first=True, padding_value=self._pad_token or 0)
        mask_BL = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        logits: Tensor = self.model(input_ids=tokens_BL, attention_mask=mask_BL).logits
        return logits

    def _without_trailing_pads(self, text: Tokens) -> Tokens:
        """A decoder is scored at its last token that is not padding, often before end-of-text."""
        end = len(text)
        while end > 1 and text[end - 1] == self._pad_token:
            end -= 1
        return text[:end]

    def _both_ways(self, trunk: Trunk) -> tuple[Tensor, Tensor]:
        tokens = probe_tokens(self.model)
        texts = [tokens[5:], tokens[:6]]
        return self._packed(trunk, texts), self._plain(texts)
