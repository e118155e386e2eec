"""Why a reward may give every response the same score."""

from collections.abc import Sequence
from statistics import fmean

from trainer.episodes.episode import Episode
from trainer.rewards.build import named_parts
from trainer.rewards.config import RewardConfig
from trainer.rewards.graders import grader_for

_MARKERS = {"gsm8k": "#### ", "math": "\\boxed", "math_strict": "\\boxed", "dapo": "Answer:"}


def constant_cause(config: RewardConfig, episodes: Sequence[Episode], value: float) -> str:
    """The likeliest cause, with its fix."""
    responses, truncated = [one.text for one in episodes], fmean(not one.ended for one in episodes)
    others = [getattr(config.weights, name) for name in named_parts(config) if name != "function"]
    if not named_parts(config):
        return "no episode does better than another; see what the environment answers, below"
    if not any((*others, *config.function_weights)):
        return "every weight under reward.weights is 0"
    if not any(response.strip() for response in responses):
        return "the model writes nothing; see whether the prompt needs another data.chat_template"
    if config.grader:
        source = episodes[0].prompt.data_source
        grader = grader_for(source) if config.grader == "auto" else config.grader
        return _grader_cause(str(grader), responses, value, truncated)
    if len(set(responses)) == 1:
        return "the model always writes the same; raise rollout.temperature"
    if not config.function:
        return "the scorer does not tell these responses apart; check what it reads, below"
    cause = "the function ignores the response, or looks for something that no response holds"
    if all(one.prompt.ground_truth is None for one in episodes):
        cause += "; its `ground_truth` is None, since the data has none (see data.answer_column)"
    if truncated > 0.5:
        cause += f"; {truncated:.0%} of the responses are cut off at rollout.max_response_tokens"
    return cause


def _grader_cause(grader: str, responses: Sequence[str], value: float, truncated: float) -> str:
    if value > 0:
        return "the model already gets every answer right; use harder prompts"
    if truncated > 0.5:
        return (
            f"{truncated:.0%} of the responses are cut off before their answer; "
            "raise rollout.max_response_tokens"
        )
    marker = _MARKERS.get(grader)
    if marker and not any(marker in response for response in responses):
        return (
            f"the {grader} grader looks for `{marker.strip()}`, which no response holds; ask for "
            "it in the prompt, or set reward.grader=gsm8k_flexible, which takes the last number"
        )
    return (
        "no answer is right; check the ground truth below (data.answer_column), or start from a "
        "stronger model or easier prompts"
    )
