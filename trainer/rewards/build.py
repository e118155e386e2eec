"""Builds the reward and the monitor that a config names."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainer.data.examples import Example, Prompt
from trainer.models.config import ModelConfig
from trainer.rewards.config import RewardConfig
from trainer.rewards.function import CallContext, FunctionScorer, names_function
from trainer.rewards.graders import Grader
from trainer.rewards.pool import FunctionPool
from trainer.rewards.reward import Detailed, Part, Reward, quoted


def named_parts(config: RewardConfig) -> list[str]:
    """The keys under `reward.weights` whose scorer is set."""
    parts = {"grader": config.grader, "function": config.function, "model": config.model}
    return [name for name, setting in {**parts, "judge": config.judge.url}.items() if setting]


class _EnvironmentScorer:
    def __call__(self, prompts: Sequence[Example], responses: Sequence[str]) -> list[Detailed]:
        played = (one.played if isinstance(one, Prompt) else None for one in prompts)
        return [Detailed(one.reward if one else None) for one in played]

    def shown(self, prompt: Example, response: str) -> str:
        return f"each turn, the last being {quoted(response)}"


def build_reward(
    config: RewardConfig, model: ModelConfig, context: CallContext, environment: bool = False
) -> Reward:
    """`model` gives a reward model its device, precision and token budget."""
    weights, parts = config.weights, []
    if environment:
        parts.append(Part("the environment", _EnvironmentScorer(), key="environment"))
    if config.grader:
        grader = Grader(config.grader)
        parts.append(Part(f"the {config.grader} grader", grader, weights.grader, "grader"))
    parts += _functions(config, context)
    if config.model:
        from trainer.rewards.classifier import ClassifierScorer

        classifier = ClassifierScorer(
            config.model, "reward.model", model, config.model_label, config.model_max_tokens
        )
        parts.append(Part("the reward model", classifier, weights.model, "model"))
    if config.judge.url:
        from trainer.rewards.judge import JudgeScorer

        parts.append(Part("the judge", JudgeScorer(config.judge), weights.judge, "judge"))
    if len(parts) == 1 and not config.function:
        # Its curve would only repeat the reward's.
        return Reward((replace(parts[0], key=None),))
    return Reward(tuple(parts))


def build_monitor(config: RewardConfig, model: ModelConfig, context: CallContext) -> Reward | None:
    if config.monitor is None:
        return None
    kind = "function" if names_function(config.monitor) else "model"
    settings = {kind: config.monitor, "workers": config.workers, "timeout_s": config.timeout_s}
    (part,) = build_reward(RewardConfig.model_validate(settings), model, context).parts
    return Reward((Part("the monitor", part.scorer),))


def _functions(config: RewardConfig, context: CallContext) -> Iterator[Part]:
    pool = FunctionPool(config.workers)
    taken = Counter(name for name in named_parts(config) if name != "function")
    for spec, weight in zip(config.functions, config.function_weights, strict=True):
        scorer = FunctionScorer(
            spec, "reward.function", config.function_kwargs, config.timeout_s, pool, context
        )
        taken[scorer.name] += 1
        key = scorer.name if taken[scorer.name] == 1 else f"{scorer.name}_{taken[scorer.name]}"
        name = "the reward function" + (f" `{key}`" if len(config.functions) > 1 else "")
        yield Part(name, scorer, weight, key)
