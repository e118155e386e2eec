"""What a run uses where its config is silent: the task's prompts and the task's reward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from trainer.cache import Stamp, stamp
from trainer.config import TrainerConfig
from trainer.data.compact import Examples
from trainer.data.config import DataConfig, EnvironmentData
from trainer.data.examples import Example, Message
from trainer.data.sources import files_of, listed, read_sources, read_splits
from trainer.data.splits import Splits
from trainer.errors import InputError
from trainer.rewards.build import named_parts
from trainer.rewards.config import GraderName, RewardConfig
from trainer.tasks import arithmetic, calculator, sentiment

_SEEDS = 10_000


@dataclass(frozen=True, slots=True)
class _Task:
    """These stay out of the config, so that the user's own replace them instead of joining them."""

    examples: Callable[[], Splits]
    grader: GraderName | None = None
    reward_model: str | None = None


def _gsm8k() -> Splits:
    key = "task=gsm8k needs data.train, or else its default"
    return read_sources("openai/gsm8k:main", key, DataConfig())


_TASKS = {
    "arithmetic": _Task(arithmetic.examples, grader="exact"),
    "calculator": _Task(calculator.examples, grader="exact"),
    "sentiment": _Task(
        sentiment.examples,
        reward_model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "gsm8k": _Task(_gsm8k, grader="gsm8k_flexible"),
}


def read_examples(config: TrainerConfig) -> Splits:
    """The run's data before anything is held out. It is read again only when a file changes."""
    if config.task is not None and config.task not in _TASKS:
        raise InputError(f"task `{config.task}` is unknown; choose from {', '.join(_TASKS)}")
    played = bool(config.rollout.environment)
    if not (config.data.train or config.task or played):
        raise InputError(f"no prompts: set data.train, or choose a task from {', '.join(_TASKS)}")
    return _read(config.task, cache_key(config.data), played, stamp(data_files(config.data)))


def read_test(config: TrainerConfig) -> tuple[Sequence[Example], Sequence[str]]:
    """Every row of `data.test`, and the notices of reading it."""
    data = _data(config.data.model_dump_json(exclude={"val"}), bool(config.rollout.environment))
    found = read_splits(data, Splits(()))
    return found.test, found.notices


def reward_config(config: TrainerConfig) -> RewardConfig:
    """The user's reward; else the task's; else the graders that the rows' `data_source` implies."""
    if named_parts(config.reward) or config.rollout.environment:
        return config.reward
    if config.task is not None:
        task = _TASKS[config.task]
        return config.reward.model_copy(update={"grader": task.grader, "model": task.reward_model})
    return config.reward.model_copy(update={"grader": "auto"})


def cache_key(data: DataConfig) -> str:
    """As JSON. Sweeps vary these keys, which change nothing that is cached."""
    return data.model_dump_json(exclude={"batch_size", "demonstration_column", "shuffle"})


def data_files(data: DataConfig) -> list[Path]:
    """Every local file that the config's data is read from."""
    found = [
        files_of(source, f"data.{split}") or {}
        for split in ("train", "val", "test")
        for source in listed(getattr(data, split))
    ]
    return [path for files in found for paths in files.values() for path in paths]


@lru_cache(maxsize=2)
def _read(task: str | None, settings: str, played: bool, files: Stamp) -> Splits:
    data, own = _data(settings, played), _TASKS[task].examples if task else _seeds
    return read_splits(data, None if data.train else own())


def _data(settings: str, played: bool) -> DataConfig:
    return (EnvironmentData if played else DataConfig).model_validate_json(settings)


def _seeds() -> Splits:
    """For an environment that makes up its own problems."""
    blank = (Message("user", ""),)
    rows = (
        Example(messages=blank, origin=f"seed {n}", columns={"seed": n}, setting=str(n))
        for n in range(_SEEDS)
    )
    return Splits(Examples(rows))
