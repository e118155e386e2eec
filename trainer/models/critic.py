"""Value estimates for each response token."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.backbone import Backbone
from trainer.models.config import ModelConfig
from trainer.models.loading import Kind, load_config, load_to_train
from trainer.models.lora import add_adapters
from trainer.models.placement import place
from trainer.sequences import Sequences


class ValueHead(nn.Linear):
    """Starts at zero, so a new critic predicts no reward until it has seen some."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, 1)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, hidden_NH: Tensor) -> Tensor:
        return nn.functional.linear(hidden_NH, self.weight.float(), self.bias.float())[:, 0]


class Critic(nn.Module):
    """Starts from a causal model, or from a reward model and its scoring head."""

    def __init__(
        self, config: ModelConfig, path: str, *, seed: int = 0, sharded: bool = False
    ) -> None:
        super().__init__()
        stored = load_config(path)
        placement = place(config, stored)
        architectures = stored.architectures or []
        is_classifier = any(name.endswith("ForSequenceClassification") for name in architectures)
        kind: Kind = "classifier" if is_classifier else "causal"
        adapters = config.lora_rank > 0
        model: Any = load_to_train(path, kind, placement, adapters=adapters, sharded=sharded)
        # In transformers, only decoders call their classification head `score`.
        if is_classifier and not hasattr(model, "score"):
            raise InputError(
                f"The critic cannot start from {path}: it is an encoder, which would see the "
                "tokens that it is to predict. Use a causal model, or a reward model built on one."
            )
        last_layer = model.score if is_classifier else model.get_output_embeddings()
        body = model.base_model
        if adapters:
            add_adapters(body, config, seed)
        self.backbone = Backbone(body, config, placement, sharded)
        self.head = ValueHead(last_layer.weight.shape[1]).to(placement.device)
        if is_classifier and model.config.num_labels == 1:
            with torch.no_grad():
                self.head.weight.copy_(last_layer.weight)

    def forward(self, sequences: Sequences) -> Tensor:
        """The value of the state before each response token, in the mask's order, in one pass."""
        values_N: Tensor = self.head(self.backbone(sequences))
        return values_N
