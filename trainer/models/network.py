"""A Hugging Face model as one module, whose forward pass gives hidden states."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.models.config import ModelConfig
from trainer.models.placement import Placement
from trainer.models.plain import response_hidden
from trainer.sequences import Sequences


class Network(nn.Module):
    """Every pass over the weights goes through `forward`, so this is the root that FSDP2 wraps."""

    def __init__(self, model: PreTrainedModel, config: ModelConfig, placement: Placement) -> None:
        super().__init__()
        self.model = model
        self.placement = placement

    @property
    def decoder(self) -> nn.Module:
        decoder: nn.Module = self.model.get_decoder()
        return decoder

    @property
    def layers(self) -> list[nn.Module]:
        """The transformer blocks."""
        stacks = [stack for stack in self.decoder.modules() if isinstance(stack, nn.ModuleList)]
        return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters())))

    def forward(self, sequences: Sequences) -> Tensor:
        with self.placement.autocast():
            return response_hidden(self.decoder, sequences, self.placement.device)
