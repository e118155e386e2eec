"""Everything that a run needs besides its weights, kept for the next trial in this process."""

import gc
import hashlib
import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch
from cachetools import LRUCache, cached
from transformers import PreTrainedTokenizerBase

from trainer.cache import Stamp, stamp
from trainer.config import TrainerConfig
from trainer.data.compact import Examples
from trainer.data.config import DataConfig
from trainer.data.encoding import Encoder, Prompts
from trainer.data.examples import Prompt, TrainerState
from trainer.data.history import History, marks
from trainer.data.hub import locate_model
from trainer.data.sources import group_responses
from trainer.data.splits import Splits, hold_out
from trainer.episodes.chat import Chat
from trainer.episodes.stage import Stage, stage_for
from trainer.errors import InputError
from trainer.inputs.check import NO_MODEL
from trainer.inputs.context import context_tokens
from trainer.inputs.sources import data_key, read_examples, reward_config
from trainer.models.adapter import adapter_notices, with_adapter
from trainer.models.config import ModelConfig
from trainer.models.loading import forget_models, load_config, load_tokenizer
from trainer.rewards.build import build_monitor, build_reward
from trainer.rewards.config import RewardConfig
from trainer.rewards.function import CallContext, names_function, parse_function
from trainer.rewards.reward import Reward
from trainer.tasks.defaults import BUILT_MODELS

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
    chat: Chat
    train: Sequence[Prompt] = ()
    """Tokenized on demand: going through them all takes as long as tokenizing them all."""
    val: tuple[Prompt, ...] = ()
    test: tuple[Prompt, ...] = ()
    reward: Reward = field(default_factory=lambda: Reward(()))
    monitor: Reward | None = None
    stage: Stage | None = None
    notices: tuple[str, ...] = ()
    """A line for everything that was left out of the data or cut, with its count."""
    digest: str = ""
    """Equal wherever the prompts and the tokenizer are."""
    history: History = field(default_factory=History)
    """The model's before this run, with this run's held-out prompts."""
    train_marks: np.ndarray = field(default_factory=lambda: marks(Examples()))
    """What a `History` would hold of each training row."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.chat.encoder.tokenizer

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self.chat.encoder.stop_tokens

    def decode(self, responses: Sequence[Sequence[int]]) -> list[str]:
        """All that the model wrote, special tokens such as `</think>` too, but for its ending."""
        rows = [list(row[:-1] if row and row[-1] in self._endings else row) for row in responses]
        # transformers' own `batch_decode` is a loop in Python, and a tenth of a small model's step.
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            return list(backend.decode_batch(rows, skip_special_tokens=False))
        return [str(self.tokenizer.decode(row, clean_up_tokenization_spaces=False)) for row in rows]

    @cached_property
    def _endings(self) -> set[int]:
        """A stop token that is ordinary text, such as a full stop, is a part of the response."""
        marks = {*self.tokenizer.get_added_vocab().values(), *self.tokenizer.all_special_ids}
        return marks & {*self.stop_tokens}


def prepare(config: TrainerConfig) -> Setup:
    path = model_folder(config)
    named = config.data.history, with_adapter(config.model).adapter
    earlier = path, *(Path(folder) for folder in named if folder)
    if config.data.history and not History.files(Path(config.data.history)):
        raise InputError(f"data.history: {config.data.history} has no record of a run's prompts")
    setup = _without_rewards(config, path, earlier)
    notices = (*setup.notices, *adapter_notices(config.model, path))
    return with_rewards(config, replace(setup, notices=notices))


def without_data(model: Path, data: DataConfig, max_response_tokens: int) -> Setup:
    tokenizer = load_tokenizer(str(model))
    context = context_tokens(load_config(str(model)), tokenizer)
    encoder = Encoder(tokenizer, data, context, max_response_tokens, _model_stops(model))
    return Setup(str(model), Chat(encoder))


def with_rewards(config: TrainerConfig, setup: Setup) -> Setup:
    wanted, stage = reward_config(config), stage_for(config)
    context = CallContext(
        setup.chat.encoder.response_ids,
        final_state(config, len(setup.train)),
        wanted.with_prompt,
        stage.environment[0] if stage and stage.environment else "",
    )
    reward, monitor = _rewards(
        wanted.model_dump_json(exclude=_LEARNING_ONLY),
        ModelConfig(
            **config.model.model_dump(include={"device", "dtype", "max_tokens", "fast_path"})
        ),
        context if wanted.function or wanted.monitor else CallContext(),
        bool(stage and any(offer.rewards for offer in stage.offers.values())),
        _reward_stamp(wanted),
    )
    return replace(setup, reward=reward, monitor=monitor, stage=stage)


def final_state(config: TrainerConfig, prompts: int) -> TrainerState:
    steps_per_epoch = max(prompts // config.data.batch_size, 1)
    steps = config.epochs * steps_per_epoch if config.epochs else config.steps
    return TrainerState(steps, steps, steps_per_epoch)


def release_device() -> None:
    """Drop the models that this process keeps on a GPU, for other processes that will need it."""
    if torch.cuda.is_initialized():
        _rewards.cache_clear()
        forget_models()
        gc.collect()
        torch.cuda.empty_cache()


def model_folder(config: TrainerConfig) -> Path:
    """The starting model, downloaded or built if this is its first use."""
    if config.model.source is not None:
        return locate_model(config.model.source, "model.path")
    if config.task not in BUILT_MODELS:
        raise InputError(NO_MODEL)
    folder: Path = resolve_name(f"trainer.tasks.{config.task}_model:model_folder")()
    return folder


def _prompts_key(config: TrainerConfig, model: Path, earlier: tuple[Path, ...]) -> Hashable:
    rollout = config.rollout.engine == "replay", config.rollout.max_response_tokens
    files = stamp([model, *History.files(*earlier)])
    return data_key(config), config.eval.prompts, rollout, model, files


@cached(LRUCache(4), _prompts_key)
def _without_rewards(config: TrainerConfig, model: Path, earlier: tuple[Path, ...]) -> Setup:
    given = read_examples(config)
    setup = without_data(model, config.data, config.rollout.max_response_tokens)
    encoder = setup.chat.encoder
    rows, long_train = encoder.fitting(given.train, "training")
    val_rows, long_val = encoder.fitting(given.val, "validation")
    test_rows, long_test = encoder.fitting(given.test, "test")
    notices = (*given.notices, *encoder.unused_arguments(), *long_train, *long_val, *long_test)
    splits = hold_out(
        Splits(rows, val_rows, test_rows, notices, History.read(*earlier)),
        config.eval.prompts,
        each_val_set=isinstance(config.data.val, dict),
    )
    train: Sequence[Prompt] = Prompts(splits.train, encoder)
    dropped: list[str] = []
    if config.rollout.engine == "replay":
        train, dropped = encoder.for_replay(group_responses(splits.train))
    val, test = encoder.for_evaluation(splits.val), encoder.for_evaluation(splits.test)
    digest = hashlib.blake2b(Examples.of(splits.train).hashes.tobytes())
    digest.update(repr([one.tokens for one in (*val, *test)]).encode())
    return replace(
        setup,
        train=train,
        val=val,
        test=test,
        notices=(*splits.notices, *dropped),
        digest=digest.hexdigest(),
        history=splits.history,
        train_marks=marks(Examples.of(splits.train)),
    )


def _model_stops(model: Path) -> tuple[int, ...]:
    file = model / "generation_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    ends = settings.get("eos_token_id", getattr(load_config(str(model)), "eos_token_id", None))
    return (ends,) if isinstance(ends, int) else tuple(ends or ())


@lru_cache(maxsize=2)
def _rewards(
    settings: str, model: ModelConfig, context: CallContext, environment: bool, files: Stamp
) -> tuple[Reward, Reward | None]:
    config = RewardConfig.model_validate_json(settings)
    return build_reward(config, model, context, environment), build_monitor(config, model, context)


def _reward_stamp(config: RewardConfig) -> Stamp:
    named = [name for name in (*config.functions, config.model, config.monitor) if name]
    return stamp([parse_function(n, "reward")[0] if names_function(n) else Path(n) for n in named])
