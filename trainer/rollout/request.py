"""What an engine is asked to sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from trainer.rollout.draw import Drawing
from trainer.rollout.stops import StopStrings
from trainer.sequences import Tokens


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Tokens]
    uniforms_BT: Tensor
    """A row's random numbers decide its text, which is at most T tokens long."""
    drawing: Drawing = field(default_factory=Drawing)
    strings: StopStrings | None = None

    def select(self, rows: slice) -> "Request":
        return replace(self, prompts=self.prompts[rows], uniforms_BT=self.uniforms_BT[rows])
