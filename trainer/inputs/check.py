"""Finds bad input before any compute is spent. It imports no torch and downloads no model."""

from collections.abc import Sequence
from importlib.util import find_spec

from trainer.config import TrainerConfig
from trainer.data.encoding import NO_STORED_RESPONSES
from trainer.data.examples import Example
from trainer.data.hub import check_model
from trainer.data.splits import hold_out
from trainer.errors import InputError
from trainer.inputs.sources import read_examples, reward_config
from trainer.rewards.build import named_parts
from trainer.rewards.config import RewardConfig
from trainer.rewards.function import check_function, names_function

NO_MODEL = "no model: set model.path, or choose a task such as task=sentiment"


def check_inputs(config: TrainerConfig) -> None:
    """Raise `InputError` for a model, data file or reward that cannot be used."""
    if config.rollout.engine == "vllm":
        check_vllm()
    if config.model.path is not None:
        check_model(config.model.path, "model.path")
    elif config.task != "arithmetic":
        raise InputError(NO_MODEL)
    if config.critic.path is not None:
        check_model(config.critic.path, "critic.path")
    given = read_examples(config)
    splits = hold_out(given, config.eval.prompts)
    if config.rollout.engine == "replay" and not any(one.stored for one in splits.train):
        raise InputError(NO_STORED_RESPONSES)
    _check_reward(reward_config(config, given.train), [*given.train, *given.val, *given.test])


def check_vllm() -> None:
    if find_spec("vllm") is None:
        raise InputError(
            "rollout.engine=vllm needs vLLM, which is not installed: run `pip install '.[vllm]'` "
            "in autotune's folder, or set rollout.engine=native"
        )


def _check_reward(reward: RewardConfig, examples: Sequence[Example]) -> None:
    if reward.grader and (blank := [one for one in examples if one.ground_truth is None]):
        raise InputError(
            f"{blank[0].origin}: no ground truth, which the {reward.grader} grader needs "
            f"({len(blank)} of {len(examples)} prompts lack one); fill in a column `answer`, "
            "name another with data.answer_column, or set reward.function"
        )
    if reward.judge.model and not reward.judge.url:
        raise InputError("reward.judge.model is set, but reward.judge.url is not")
    for name, weight in reward.weights:
        if weight != 1 and name not in named_parts(reward):
            raise InputError(
                f"reward.weights.{name} has nothing to weigh: reward.{name} is not set"
            )
    if reward.function:
        check_function(reward.function, "reward.function", tuple(reward.function_kwargs))
    if reward.model:
        check_model(reward.model, "reward.model")
    if reward.judge.url:
        from trainer.rewards.judge import JudgeScorer

        JudgeScorer(reward.judge)
    if reward.monitor and names_function(reward.monitor):
        check_function(reward.monitor, "reward.monitor", ())
    elif reward.monitor:
        check_model(reward.monitor, "reward.monitor")
