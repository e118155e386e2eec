"""Value estimates for each response token."""

from torch import Tensor, nn

from trainer.models.config import ModelConfig
from trainer.models.loading import load_trainable
from trainer.models.network import Network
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
        return super().forward(hidden_NH.float())[:, 0]


class Critic(nn.Module):
    def __init__(
        self, config: ModelConfig, path: str, *, seed: int = 0, sharded: bool = False
    ) -> None:
        super().__init__()
        placement = place(config)
        model = load_trainable(path, "causal", placement).base_model
        self.network = Network(model, config, placement)
        self.head = ValueHead(model.config.hidden_size).to(placement.device)

    def forward(self, sequences: Sequences) -> Tensor:
        return self.head(self.network(sequences))

    def values(self, sequences: Sequences) -> Tensor:
        return self(sequences)
