"""The algorithms by name, with what each needs. Importing it does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Algorithm:
    title: str
    estimator: str
    """`module:function`, under `trainer.algorithms.advantages`."""
    needs_critic: bool = False
    needs_groups: bool = False
    """Whether it compares the responses to one prompt."""
    reads: tuple[str, ...] = ()
    """Which of `gamma`, `lam` and `divide_by_std`, under `advantage`, it uses."""


ALGORITHMS = {
    "ppo": Algorithm("PPO", "gae:estimate", needs_critic=True, reads=("gamma", "lam")),
    "grpo": Algorithm("GRPO", "grpo:estimate", needs_groups=True, reads=("divide_by_std",)),
}
FALLBACK = "grpo"
"""What a run turns to when its critic diverges."""


def algorithm_named(name: str) -> Algorithm:
    return ALGORITHMS[name]
