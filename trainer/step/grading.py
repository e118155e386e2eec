"""A model on any number of rows, a batch at a time, with nothing loaded to train it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.config import TrainerConfig
from trainer.data.compact import Examples
from trainer.data.examples import Example
from trainer.data.history import History, marks
from trainer.episodes.episode import Episode
from trainer.inputs.setup import model_folder, release_device, with_rewards, without_data
from trainer.models.adapter import with_adapter
from trainer.progress import logger
from trainer.state.position import held_out_uniforms
from trainer.step.rollout import frozen_rollouts


class Graded(NamedTuple):
    sampled: Sequence[Episode]
    """`eval.n` of them, from the random numbers that a run's own test uses."""
    greedy: Episode


class Grading:
    """Of the model that `config` starts with."""

    def __init__(self, config: TrainerConfig) -> None:
        self._config, self._folder = config, model_folder(config)
        self._setup = without_data(self._folder, config.data, config.rollout.max_response_tokens)

    def fitting(self, rows: Sequence[Example]) -> tuple[Examples, list[str]]:
        """The rows that this model can read, and what is to be said of them."""
        kept, notices = self._setup.chat.encoder.fitting(rows, "test")
        adapter = with_adapter(self._config.model).adapter
        trained = History.read(self._folder, *[Path(adapter)] if adapter else []).trained
        if seen := int(np.isin(marks(kept), trained).any(1).sum()):
            notices.append(f"It was trained on {seen:,} of these prompts, which flatters it.")
        return kept, notices

    def grade(self, rows: Sequence[Example]) -> Iterator[Graded]:
        yield from self._grade(rows)
        release_device()

    def _grade(self, rows: Sequence[Example]) -> Iterator[Graded]:
        config, n, limit = (
            self._config,
            self._config.eval.n,
            self._config.rollout.max_response_tokens,
        )
        rollouts = frozen_rollouts(config, with_rewards(config, self._setup))
        prompts = self._setup.chat.encoder.prompts(rows)
        size = max(config.data.batch_size * config.rollout.n // n, 1)  # as in a training step
        with closing(rollouts.engine) as engine:
            engine.start([])
            for notice in engine.take_notices():
                if notice.rule == "engine":
                    logger.info(notice.message)
            for start in range(0, len(rows), size):
                asked = list(islice(prompts, size))
                places = range(start, start + len(asked))
                uniforms_BT = held_out_uniforms(places, len(rows), n, limit, test=True)
                sampled = rollouts.sample([one for one in asked for _ in range(n)], uniforms_BT)
                for place, greedy in enumerate(rollouts.sample(asked, uniforms_BT[::n], True)):
                    yield Graded(sampled[place * n : (place + 1) * n], greedy)
