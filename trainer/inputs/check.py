"""Finds bad input before any compute is spent. It imports no torch and downloads no model."""

from collections.abc import Sequence
from importlib.util import find_spec

from trainer.algorithms.registry import check_file
from trainer.config import TrainerConfig
from trainer.data.compact import Examples
from trainer.data.demonstrations import check_demonstrations
from trainer.data.encoding import NO_STORED_RESPONSES
from trainer.data.examples import Example
from trainer.data.hub import check_model
from trainer.data.splits import split
from trainer.episodes.stage import stage_for
from trainer.errors import InputError
from trainer.inputs.sources import read_examples, reward_config
from trainer.models.adapter import with_adapter
from trainer.progress import tracked
from trainer.rewards.build import named_parts
from trainer.rewards.config import RewardConfig
from trainer.rewards.function import check_functions, names_function
from trainer.rewards.graders import GRADERS, grader_for
from trainer.tasks.defaults import BUILT_MODELS

NO_MODEL = "no model: set model.path, or choose a task such as task=sentiment"


def check_inputs(config: TrainerConfig) -> None:
    """Raise `InputError` for a model, data file or reward that cannot be used."""
    if config.rollout.engine == "vllm" and find_spec("vllm") is None:
        raise InputError(
            "rollout.engine=vllm needs vLLM, which is not installed: run `pip install '.[vllm]'` "
            "in autotune's folder, or set rollout.engine=native"
        )
    check_quantization(config.model.quantization)
    if config.model.source is not None:
        check_model(config.model.source, "model.path")
    elif config.task not in BUILT_MODELS:
        raise InputError(NO_MODEL)
    with_adapter(config.model)
    if config.critic.path is not None:
        check_model(config.critic.path, "critic.path")
    check_file("algorithm", config.algorithm)
    check_file("actor.loss", config.actor.loss)
    given = read_examples(config)
    splits = split(given, config.eval.prompts)
    if config.rollout.engine == "replay" and not any(one.stored for one in splits.train):
        raise InputError(NO_STORED_RESPONSES)
    if column := config.data.demonstration_column:
        turns = config.rollout.max_turns if config.has_episodes else 1
        check_demonstrations(splits.train, column, turns)
    check_scoring(config, Examples.of(given.train, given.val, given.test))


def check_scoring(config: TrainerConfig, examples: Sequence[Example]) -> None:
    """That these rows can be played and scored."""
    reward, stage = reward_config(config), stage_for(config)
    if stage and not named_parts(reward) and not any(one.rewards for one in stage.offers.values()):
        raise InputError(
            "no reward: give the environment a method `get_reward`, or set reward.function"
        )
    for example in examples if stage and "" not in stage.offers else ():
        if stage and example.row.get("environment") not in stage.offers:
            names = ", ".join(stage.offers)
            raise InputError(f"{example.origin}: the column `environment` must name one of {names}")
    for example in () if stage else examples[:1]:
        if example.row.get("agent_name") == "tool_agent" or example.extra_info.get(
            "need_tools_kwargs"
        ):
            raise InputError(
                f"{example.origin}: the row is for verl's tools. Name the same functions in "
                "rollout.tools, or run verl on this data under `command:`."
            )
    _check_reward(reward, examples)


def check_quantization(quantization: str | None) -> None:
    if quantization and find_spec("bitsandbytes") is None:
        raise InputError(
            f"model.quantization={quantization} needs bitsandbytes, which is not installed: run "
            "`pip install '.[quantization]'` in autotune's folder"
        )


def _check_reward(reward: RewardConfig, examples: Sequence[Example]) -> None:
    if reward.grader:
        _check_grader(reward.grader, examples)
    if reward.judge.model and not reward.judge.url:
        raise InputError("reward.judge.model is set, but reward.judge.url is not")
    for name, weight in reward.weights:
        if weight != 1 and name not in named_parts(reward):
            raise InputError(
                f"reward.weights.{name} has nothing to weigh: reward.{name} is not set"
            )
    if reward.function:
        check_functions(reward.functions, "reward.function", reward.function_kwargs, examples)
    if reward.model:
        check_model(reward.model, "reward.model")
    if reward.judge.url:
        from trainer.rewards.judge import JudgeScorer

        JudgeScorer(reward.judge)
    if reward.monitor and names_function(reward.monitor):
        check_functions([reward.monitor], "reward.monitor", (), examples)
    elif reward.monitor:
        check_model(reward.monitor, "reward.monitor")


def _check_grader(grader: str, examples: Sequence[Example]) -> None:
    blank, sources = [], dict[str, str]()
    for example in tracked(examples, "Checking the ground truths", "prompts", len(examples)):
        sources.setdefault(example.data_source, example.origin)
        if example.ground_truth is None:
            blank.append(example.origin)
    if grader == "auto" and (unknown := [name for name in sources if not grader_for(name)]):
        name = unknown[0]
        cause = f" for the data_source `{name}` ({sources[name]})" if name else ""
        raise InputError(
            f"no reward{cause}: set reward.function (file.py:name), reward.model, reward.judge.url "
            f"or reward.grader ({', '.join(GRADERS)})"
        )
    if blank:
        raise InputError(
            f"{blank[0]}: no ground truth, which the {grader} grader needs "
            f"({len(blank)} of {len(examples)} prompts lack one); fill in a column `answer`, "
            "name another with data.answer_column, or set reward.function"
        )
