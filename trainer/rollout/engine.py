"""The seam between the trainer and whatever writes its responses."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from trainer.config import TrainerConfig
from trainer.models.policy import Policy
from trainer.sequences import Sampled, Tokens


class RolloutEngine(Protocol):
    """A sampler with its own copy of the weights. Each worker has one.

    The trainer calls `wake`, then `weights_changed` if they have, then `sample`, then `sleep`.
    Throughout, the policy's weights are whole, even under FSDP2.
    """

    def wake(self) -> None: ...

    def weights_changed(self) -> None:
        """Copy the policy's weights: an update, a rollback or a resume has moved them."""

    def sample(
        self,
        prompts: Sequence[Tokens],
        uniforms_BT: Tensor,
        *,
        temperature: float,
        greedy: bool = False,
    ) -> Sampled:
        """At most T tokens for each prompt. A row's random numbers decide its text."""

    def sleep(self) -> None:
        """Give the device's memory back for the update."""

    def close(self) -> None: ...


def open_engine(config: TrainerConfig, model_path: str, policy: Policy) -> RolloutEngine | None:
    """`None` where the policy samples for itself, as it also does to evaluate a replay."""
    if config.rollout.engine != "vllm":
        return None
    from trainer.rollout.vllm import VllmEngine

    return VllmEngine(config, model_path, policy)
