"""Builds the reward and the monitor that a config names."""

from trainer.models.config import ModelConfig
from trainer.rewards.config import RewardConfig
from trainer.rewards.function import FunctionScorer, names_function
from trainer.rewards.graders import Grader
from trainer.rewards.reward import Part, Reward


def named_parts(config: RewardConfig) -> list[str]:
    """The keys under `reward.weights` whose scorer is set."""
    parts = {"grader": config.grader, "function": config.function, "model": config.model}
    return [name for name, setting in {**parts, "judge": config.judge.url}.items() if setting]


def build_reward(config: RewardConfig, model: ModelConfig) -> Reward:
    """`model` gives a reward model its device, precision and token budget."""
    weights, parts = config.weights, []
    if config.grader:
        parts.append(Part(f"the {config.grader} grader", Grader(config.grader), weights.grader))
    if config.function:
        function = FunctionScorer(
            config.function, "reward.function", config.function_kwargs, config.timeout_s
        )
        parts.append(Part("the reward function", function, weights.function))
    if config.model:
        from trainer.rewards.classifier import ClassifierScorer

        classifier = ClassifierScorer(
            config.model, "reward.model", model, config.model_label, config.model_max_tokens
        )
        parts.append(Part("the reward model", classifier, weights.model))
    if config.judge.url:
        from trainer.rewards.judge import JudgeScorer

        parts.append(Part("the judge", JudgeScorer(config.judge), weights.judge))
    return Reward(tuple(parts))


def build_monitor(config: RewardConfig, model: ModelConfig) -> Reward | None:
    if config.monitor is None:
        return None
    if names_function(config.monitor):
        scorer = FunctionScorer(config.monitor, "reward.monitor", {}, config.timeout_s)
        return Reward((Part("the monitor", scorer),))
    from trainer.rewards.classifier import ClassifierScorer

    classifier = ClassifierScorer(config.monitor, "reward.monitor", model, None, None)
    return Reward((Part("the monitor", classifier),))
