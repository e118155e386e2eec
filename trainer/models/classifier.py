"""Frozen sequence-classification models, as reward models use them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.models.config import ModelConfig
from trainer.models.loading import load_frozen
from trainer.models.placement import place
from trainer.sequences import Tokens


class Classifier:
    def __init__(self, config: ModelConfig, path: str) -> None:
        self.model = load_frozen(path, "classifier", place(config))

    @torch.no_grad()
    def logits(self, rows: Sequence[Tokens]) -> Tensor:
        return torch.cat([self.model(torch.tensor([row])).logits.float() for row in rows])
