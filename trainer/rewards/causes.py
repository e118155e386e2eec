"""Why a reward may give every response the same score."""

from collections.abc import Sequence

from trainer.data.examples import Example
from trainer.rewards.build import named_parts
from trainer.rewards.config import RewardConfig
from trainer.rewards.graders import grader_for

_MARKERS = {"gsm8k": "#### ", "math": "\\boxed", "math_strict": "\\boxed", "dapo": "Answer:"}


def constant_cause(
    config: RewardConfig, prompt: Example, responses: Sequence[str], value: float, truncated: float
) -> str:
    """The likeliest cause, with its fix. `truncated` is the share of responses cut off."""
    others = [getattr(config.weights, name) for name in named_parts(config) if name != "function"]
    if named_parts(config) and not any((*others, *config.function_weights)):
        return "every weight under reward.weights is 0"
    if config.grader and value > 0:
        return "the model already gets every answer right; use harder prompts"
    if config.grader and truncated > 0.5:
        return f"{truncated:.0%} of the responses are cut off; raise rollout.max_response_tokens"
    grader = grader_for(prompt.data_source) if config.grader == "auto" else config.grader
    marker = _MARKERS.get(str(grader))
    if marker and not any(marker in response for response in responses):
        return (
            f"the {grader} grader looks for `{marker.strip()}`, which no response holds; ask for "
            "it in the prompt, or set reward.grader=gsm8k_flexible, which takes the last number"
        )
    return "the reward ignores the response, or looks for something that no response holds"
