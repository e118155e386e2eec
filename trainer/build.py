"""The one way to get a trainer."""

from typing import Any

from trainer.config import TrainerConfig
from trainer.interface import Learner


def build_learner(config: TrainerConfig) -> Learner[Any, Any]:
    """One worker trains in this process, and does not import Ray."""
    from trainer.learner import LocalLearner
    from trainer.tasks.setup import prepare

    return LocalLearner(config, prepare(config))
