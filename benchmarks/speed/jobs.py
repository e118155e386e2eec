"""What one trainer is asked to do, and what it reports after each step."""

from dataclasses import dataclass, field

LEARNING_RATE = 1e-6
KL_COEF = 0.04


@dataclass(frozen=True)
class Job:
    """Every step samples `n` responses to each of the same prompts, and makes one update."""

    model: str
    prompts: tuple[str, ...]
    """Final text, with any chat template applied; or with `turns`, the user's messages."""
    n: int
    response_tokens: int
    threads: int
    device: str
    trainer: str = "ours"
    algorithm: str = "grpo"
    reward_model: str | None = None
    """For PPO, which also starts its critic from it."""
    lora_rank: int = 0
    turns: int = 1
    """With more than one, the model has a tool."""
    workers: int = 1
    strategy: str = "ddp"
    tracked: bool = False
    """Our trainer mirrors its run to MLflow, as it does by default."""


@dataclass(frozen=True)
class Step:
    seconds: float
    response_tokens: int
    peak_bytes: int
    phase_seconds: dict[str, float] = field(default_factory=dict)
