"""The one way to get a trainer."""

from typing import Any

from trainer.config import TrainerConfig
from trainer.interface import Learner


def build_learner(config: TrainerConfig) -> Learner[Any, Any]:
    """One worker trains in this process, without Ray. Several need Ray to have been started."""
    if config.workers > 1:
        from trainer.parallel.coordinator import Coordinator

        return Coordinator(config)
    from trainer.inputs.setup import prepare
    from trainer.learner import LocalLearner

    return LocalLearner(config, prepare(config))
