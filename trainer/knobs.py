"""The settings that can change while a run goes on. The pure watchdog may import this."""

from dataclasses import dataclass
from typing import Literal

KLEstimator = Literal["k1", "abs", "k2", "k3", "k1+", "abs+", "k2+", "k3+"]
KLController = Literal["fixed", "adaptive", "moving_average", "hold"]
FALLBACK = "grpo"
"""The algorithm that a run turns to when its critic diverges."""
FIRST_TRY_LR = 1e-6
"""Where `actor.lr: auto` begins: low enough to harm no model."""


@dataclass(frozen=True, slots=True)
class Knobs:
    """Learning rates are those before the schedule."""

    lr: float
    kl_coef: float
    kl_target: float = 0.1
    kl_controller: KLController = "fixed"
    kl_estimator: KLEstimator = "k1"
    entropy_coef: float = 0.0
    epochs: int = 1
    critic_lr: float | None = None
    algorithm: str = "grpo"
    reward_clip: tuple[float, float] | None = None
