"""Everything that a run needs besides its weights, kept for the next trial in this process."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from trainer.config import TrainerConfig
from trainer.data.config import DataConfig
from trainer.data.encoding import Encoder
from trainer.data.examples import Prompt
from trainer.data.hub import locate_model
from trainer.data.sources import group_responses
from trainer.data.splits import Splits, hold_out
from trainer.errors import InputError
from trainer.inputs.check import NO_MODEL
from trainer.inputs.sources import (
    Stamp,
    data_stamp,
    read_examples,
    reward_config,
    stamp,
    without_batch_size,
)
from trainer.models.config import ModelConfig
from trainer.models.loading import forget_models, load_tokenizer
from trainer.rewards.build import build_monitor, build_reward
from trainer.rewards.config import RewardConfig
from trainer.rewards.function import names_function, parse_function
from trainer.rewards.reward import Reward

_LEARNING_ONLY = {
    "clip",
    "normalize",
    "missing_eos_penalty",
    "overlong_buffer_tokens",
    "overlong_penalty",
}
"""Reward settings that the learner applies after scoring."""


@dataclass(frozen=True)
class Setup:
    model_path: str
    """A local folder, also for a model named on the hub."""
    tokenizer: PreTrainedTokenizerBase
    train: tuple[Prompt, ...]
    val: tuple[Prompt, ...]
    test: tuple[Prompt, ...]
    reward: Reward
    monitor: Reward | None
    notices: tuple[str, ...]
    """A line for everything that was left out of the data or cut, with its count."""

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        end = self.tokenizer.eos_token_id
        return () if end is None else (end,)

    def decode(self, responses: Sequence[Sequence[int]]) -> list[str]:
        rows = [list(response) for response in responses]
        # transformers' own `batch_decode` is a loop in Python, and a tenth of a small model's step.
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            return list(backend.decode_batch(rows, skip_special_tokens=True))
        if not rows:
            return []
        return self.tokenizer.batch_decode(
            rows, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def prepare(config: TrainerConfig) -> Setup:
    path = model_folder(config)
    prompts = _prompts(
        config.task,
        without_batch_size(config.data),
        config.eval.prompts,
        config.rollout.engine == "replay",
        config.rollout.max_response_tokens,
        path,
        stamp([path]) + data_stamp(config.data),
    )
    wanted = reward_config(config, prompts.train)
    reward, monitor = _rewards(
        wanted.model_dump_json(exclude=_LEARNING_ONLY),
        ModelConfig(
            **config.model.model_dump(include={"device", "dtype", "max_tokens", "fast_path"})
        ),
        _reward_stamp(wanted),
    )
    tokenizer = load_tokenizer(str(path))
    return Setup(
        str(path),
        tokenizer,
        prompts.train,
        prompts.val,
        prompts.test,
        reward,
        monitor,
        prompts.notices,
    )


def release_device() -> None:
    """Drop the models that this process keeps on a GPU, for other processes that will need it."""
    if torch.cuda.is_initialized():
        _rewards.cache_clear()
        forget_models()
        gc.collect()
        torch.cuda.empty_cache()


def model_folder(config: TrainerConfig) -> Path:
    """The starting model, downloaded or built if this is its first use."""
    if config.model.path is not None:
        return locate_model(config.model.path, "model.path")
    if config.task != "arithmetic":
        raise InputError(NO_MODEL)
    from trainer.tasks import arithmetic_model

    return arithmetic_model.model_folder()


@lru_cache(maxsize=4)
def _prompts(
    task: str | None,
    data: DataConfig,
    held_out: int,
    replay: bool,
    max_response_tokens: int,
    model: Path,
    files: Stamp,
) -> Splits[Prompt]:
    given = read_examples(TrainerConfig(task=task, data=data))
    encoder = Encoder(load_tokenizer(str(model)), data)
    train, long_train = encoder.prompts(given.train, "training")
    val, long_val = encoder.prompts(given.val, "validation")
    test, long_test = encoder.prompts(given.test, "test")
    notices = (*given.notices, *long_train, *long_val, *long_test)
    splits = hold_out(Splits(tuple(train), tuple(val), tuple(test), notices), held_out)
    train, dropped = list(splits.train), list[str]()
    if replay:
        train, dropped = encoder.for_replay(group_responses(train), max_response_tokens)
    val, test = (
        encoder.for_evaluation(one, max_response_tokens) for one in (splits.val, splits.test)
    )
    return Splits(tuple(train), tuple(val), tuple(test), (*splits.notices, *dropped))


@lru_cache(maxsize=2)
def _rewards(settings: str, model: ModelConfig, files: Stamp) -> tuple[Reward, Reward | None]:
    config = RewardConfig.model_validate_json(settings)
    return build_reward(config, model), build_monitor(config, model)


def _reward_stamp(config: RewardConfig) -> Stamp:
    named = [name for name in (config.function, config.model, config.monitor) if name]
    return stamp([parse_function(n, "reward")[0] if names_function(n) else Path(n) for n in named])
