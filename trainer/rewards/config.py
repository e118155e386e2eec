"""Settings under `reward`."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trainer.rewards.callables import as_specs
from trainer.section import Inert, Is, Section

GraderName = Literal["exact", "gsm8k", "gsm8k_flexible", "math", "math_strict", "dapo", "auto"]

_NO_BUFFER = Inert(
    lambda run: run.reward.overlong_buffer_tokens == 0, "reward.overlong_buffer_tokens is 0"
)


class JudgeConfig(Section):
    url: Annotated[str | None, Is.BASIC] = None
    """An OpenAI-compatible endpoint, up to and including `/v1`. Setting it turns the judge on."""
    model: Annotated[str | None, Is.BASIC] = None
    """The model that the endpoint is asked for."""
    rubric: Annotated[str, Is.BASIC] = "Rate how correct and helpful the response is."
    """What the judge is told to look for. It also sees the ground truth, where there is one."""
    scale: PositiveInt = 10
    """The judge marks from 0 to this, and the reward is the mark divided by it."""
    api_key_env: Annotated[str | None, Is.BASIC] = None
    """The name of the environment variable that holds the key. The key is never written down."""
    extra_body: dict[str, JsonValue] = {}  # noqa: RUF012 - pydantic copies defaults
    """Further fields of each request, such as `temperature: 0` or `reasoning_effort: low`."""
    timeout_s: PositiveFloat = 60
    """How long the endpoint may be silent during a request."""
    retries: NonNegativeInt = 3
    """Further tries after a time-out, a busy server or an answer without a mark."""
    patience_s: NonNegativeFloat = 300
    """How long a request goes on trying, beyond `retries`, while it is answered with HTTP 429."""
    concurrency: PositiveInt = 8
    """Requests in flight at once."""


class WeightsConfig(Section):
    grader: float = 1.0
    """Weight of `reward.grader` in the sum."""
    function: float | tuple[float, ...] = 1.0
    """Weight of `reward.function` in the sum; or a list, with one for each function."""
    model: float = 1.0
    """Weight of `reward.model` in the sum."""
    judge: float = 1.0
    """Weight of `reward.judge` in the sum."""


class RewardConfig(Section):
    grader: Annotated[GraderName | None, Is.BASIC, Is.PROBED, Is.REWARD] = None
    """A built-in comparison with the ground truth. Whichever of `grader`, `function`, `model` and
    `judge` are set are summed, and replace the task's reward."""
    function: Annotated[
        str | tuple[str, ...] | None, Is.BASIC, Is.PATH, Is.REWARD, BeforeValidator(as_specs)
    ] = None
    """`file.py:name`, a function or class with verl's, TRL's or OpenRLHF's signature, or a list
    of them. From Python, also a callable. It replaces the task's reward."""
    function_kwargs: Annotated[dict[str, JsonValue], Is.REWARD] = {}  # noqa: RUF012
    """Further keyword arguments, for each function that takes them."""
    with_prompt: Annotated[bool, Is.PROBED, Is.REWARD] = False
    """Put the prompt before the response in `solution_str`, as early forks of verl do."""
    timeout_s: Annotated[PositiveFloat, Is.NOT_EXPORTED] = 30
    """How long one call of a reward function, a tool or an environment may take."""
    workers: Annotated[PositiveInt, Is.FREE_ON_RESUME, Is.NOT_EXPORTED] = 1
    """Processes that call the functions side by side, for each worker of the trainer."""
    model: Annotated[str | None, Is.BASIC, Is.PATH, Is.REWARD] = None
    """A sequence-classification model that scores each response."""
    model_label: Annotated[str | None, Is.REWARD] = None
    """The class whose probability is the reward, for a model with several; `positive`, or else
    the second of two, if unset. A model with one output gives its logit."""
    model_max_tokens: Annotated[PositiveInt | None, Is.REWARD] = None
    """Most tokens that the reward model reads; its own limit if unset. The prompt is cut first."""
    judge: Annotated[JudgeConfig, Is.PROBED, Is.REWARD] = JudgeConfig()
    weights: Annotated[WeightsConfig, Is.REWARD] = WeightsConfig()
    allow_constant: Annotated[bool, Is.NOT_EXPORTED] = False
    """Train even if the probe finds that every response of the starting model scores the same."""
    clip: tuple[float, float] | None = None
    """Rewards are clipped to this range for learning. Logged rewards stay raw."""
    normalize: bool = False
    """Scale rewards by their running mean and spread."""
    missing_eos_penalty: float = 0.0
    """Subtracted from the reward of a response that never ends its text."""
    overlong_buffer_tokens: NonNegativeInt = 0
    """DAPO's overlong penalty grows over this many tokens before the response limit."""
    overlong_penalty: Annotated[float, _NO_BUFFER] = 1.0
    """The overlong penalty of a response that reaches the limit."""
    monitor: Annotated[
        str | None, Is.BASIC, Is.PATH, Is.NOT_EXPORTED, BeforeValidator(as_specs)
    ] = None
    """An independent score for evaluation only: `file.py:name` or a model. It exposes hacking."""

    @property
    def functions(self) -> tuple[str, ...]:
        given = self.function or ()
        return (given,) if isinstance(given, str) else given

    @property
    def function_weights(self) -> tuple[float, ...]:
        weights = self.weights.function
        return weights if isinstance(weights, tuple) else (weights,) * len(self.functions)

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if len(self.function_weights) != len(self.functions):
            raise ValueError(
                f"`reward.weights.function` has {len(self.function_weights)} weights, but "
                f"`reward.function` names {len(self.functions)}"
            )
        return self
