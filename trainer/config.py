"""Everything that decides what a trainer learns. Importing it does not import torch."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from trainer.algorithms.config import ActorConfig, AdvantageConfig, CriticConfig, KLConfig
from trainer.data.config import DataConfig
from trainer.models.config import ModelConfig
from trainer.rewards.config import RewardConfig
from trainer.rollout.config import RolloutConfig
from trainer.section import Section


class EvalConfig(Section):
    prompts: PositiveInt = 128
    """Most prompts in each of the validation and test sets."""
    every_steps: PositiveInt | None = None
    """Steps between validations; a quarter of the run if unset."""
    greedy: bool = False
    """Take the likeliest token instead of sampling with fixed random numbers."""


class TrainerConfig(Section):
    task: str | None = None
    """A built-in set of defaults: `sentiment`, `arithmetic` or `gsm8k`."""
    seed: NonNegativeInt = 0
    """Seeds the order of the data, sampling and new weights. Evaluation does not depend on it."""
    steps: PositiveInt = 100
    """Length of the run. Steps that are undone or rolled back count."""
    epochs: PositiveInt | None = None
    """Length of the run in passes over the training prompts, in place of `steps`."""
    algorithm: Literal["ppo", "grpo"] = "ppo"
    """PPO learns a critic; GRPO compares the responses to one prompt."""
    workers: PositiveInt = 1
    """Processes that share one run."""
    strategy: Literal["ddp", "fsdp2"] = "ddp"
    """With several workers, `ddp` copies the model to each and `fsdp2` shards it."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    actor: ActorConfig = ActorConfig()
    critic: CriticConfig = CriticConfig()
    kl: KLConfig = KLConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    eval: EvalConfig = EvalConfig()
