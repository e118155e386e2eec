"""What an engine is asked to sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from trainer.rollout.draw import Drawing
from trainer.rollout.pasts import Past
from trainer.rollout.stops import StopStrings
from trainer.sequences import Tokens


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Tokens]
    uniforms_BT: Tensor
    """A row's random numbers decide its text, which is at most T tokens long."""
    drawing: Drawing = field(default_factory=Drawing)
    strings: StopStrings | None = None
    pasts: Sequence[Past] = ()
    """One for each row, where more turns may follow. An engine may read it and fill it in."""

    def select(self, rows: slice) -> "Request":
        prompts, pasts = self.prompts[rows], self.pasts[rows]
        return replace(self, prompts=prompts, uniforms_BT=self.uniforms_BT[rows], pasts=pasts)
