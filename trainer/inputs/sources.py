"""What a run uses where its config is silent: the task's prompts and the task's reward."""

from collections.abc import Callable, Hashable, Sequence

from cachetools import LRUCache, cached

from trainer.cache import stamp
from trainer.config import TrainerConfig
from trainer.data.compact import Examples
from trainer.data.config import DataConfig, EnvironmentData
from trainer.data.examples import Example, Message
from trainer.data.sources import files_of, listed, read_sources, read_splits
from trainer.data.splits import Splits
from trainer.errors import InputError
from trainer.rewards.build import named_parts
from trainer.rewards.config import RewardConfig
from trainer.tasks import arithmetic, calculator, sentiment

_SEEDS = 10_000


def _gsm8k() -> Splits:
    key = "task=gsm8k needs data.train, or else its default"
    return read_sources("openai/gsm8k:main", key, DataConfig())


_SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TASKS: dict[str, tuple[Callable[[], Splits], dict[str, str]]] = {
    "arithmetic": (arithmetic.examples, {"grader": "exact"}),
    "calculator": (calculator.examples, {"grader": "exact"}),
    "sentiment": (sentiment.examples, {"model": _SENTIMENT_MODEL}),
    "gsm8k": (_gsm8k, {"grader": "gsm8k_flexible"}),
}
"""Prompts and reward stay out of the config, so that the user's own replace and never join them."""


def data_key(config: TrainerConfig) -> Hashable:
    """Changes when the run's examples may, as when one of their files does."""
    found = [
        files_of(source, f"data.{split}") or {}
        for split in ("train", "val", "test")
        for source in listed(getattr(config.data, split))
    ]
    files = stamp([path for splits in found for paths in splits.values() for path in paths])
    # Sweeps vary these keys, which change nothing that is cached.
    settings = config.data.model_dump_json(
        exclude={"batch_size", "demonstration_column", "shuffle"}
    )
    return config.task, bool(config.rollout.environment), settings, files


@cached(LRUCache(2), data_key)
def read_examples(config: TrainerConfig) -> Splits:
    """The run's data before anything is held out."""
    if config.task is not None and config.task not in _TASKS:
        raise InputError(f"task `{config.task}` is unknown; choose from {', '.join(_TASKS)}")
    if not (config.data.train or config.task or config.rollout.environment):
        raise InputError(f"no prompts: set data.train, or choose a task from {', '.join(_TASKS)}")
    own = _TASKS[config.task][0] if config.task else _seeds
    return read_splits(_data(config), None if config.data.train else own())


def read_test(config: TrainerConfig) -> tuple[Sequence[Example], Sequence[str]]:
    """Every row of `data.test`, and the notices of reading it."""
    found = read_splits(_data(config).model_copy(update={"val": None}), Splits(()))
    return found.test, found.notices


def reward_config(config: TrainerConfig) -> RewardConfig:
    """The user's reward; else the task's; else the graders that the rows' `data_source` implies."""
    if named_parts(config.reward) or config.rollout.environment:
        return config.reward
    own = {"grader": "auto"} if config.task is None else _TASKS[config.task][1]
    return config.reward.model_copy(update=own)


def _data(config: TrainerConfig) -> DataConfig:
    return EnvironmentData(**dict(config.data)) if config.rollout.environment else config.data


def _seeds() -> Splits:
    """For an environment that makes up its own problems."""
    blank = (Message("user", ""),)
    rows = (
        Example(messages=blank, origin=f"seed {n}", columns={"seed": n}, setting=str(n))
        for n in range(_SEEDS)
    )
    return Splits(Examples(rows))
