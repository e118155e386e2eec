"""Settings under `rollout`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.rewards.callables import as_specs
from trainer.section import Inert, Is, Section

_NATIVE = Inert(lambda run: run.rollout.engine == "native", "native samples need no correction")
_NO_VLLM = Inert(lambda run: run.rollout.engine not in ("vllm", "auto"), "the engine is not vLLM")
_ONE_OR_MORE = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
_SPECS = BeforeValidator(as_specs)
_ONE_TURN = Inert(lambda run: not run.has_episodes, "the run has no tools and no environment")


class RolloutConfig(Section):
    engine: Annotated[Literal["native", "vllm", "auto", "replay"], Is.BASIC] = "auto"
    """`native` samples from the policy, `vllm` through vLLM, `replay` reads stored responses.
    `auto` takes vLLM where it is installed and can serve the model on a GPU."""
    n: Annotated[PositiveInt, Is.BASIC] = 1
    """Responses to each prompt. If unset: 8 where they are compared, as in GRPO, else 1."""
    max_response_tokens: Annotated[PositiveInt, Is.BASIC, Is.PROBED] = 512
    """Sampling stops here if the model has not ended the text."""
    temperature: Annotated[PositiveFloat, Is.BASIC, Is.PROBED, Is.SAMPLING] = 1.0
    """Sampling temperature. Log-probabilities are taken at the same one."""
    top_p: Annotated[float, Field(gt=0, le=1), Is.PROBED, Is.SAMPLING] = 1.0
    """Sample only from the likeliest tokens that together have this probability; 1 is off."""
    top_k: Annotated[NonNegativeInt, Is.PROBED, Is.SAMPLING] = 0
    """Sample only from this many of the likeliest tokens; 0 is off."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _ONE_OR_MORE, Is.PROBED] = ()
    """Strings that end a response. It keeps the token that completes one."""
    tools: Annotated[tuple[str, ...] | None, Is.BASIC, Is.PATH, _ONE_OR_MORE, _SPECS] = None
    """Functions that the model may call, as `file.py:name`, like TRL's `tools`. From Python, also
    callables. If unset, they are the task's."""
    environment: Annotated[str | None, Is.BASIC, Is.PATH, Is.REWARD, _SPECS] = None
    """A class with `reset`, as `file.py:Name`: either a text environment with `step`, or TRL's
    `environment_factory`. From Python, also a callable."""
    max_turns: Annotated[PositiveInt, Is.PROBED, Is.SAMPLING, _ONE_TURN] = 10
    """The most turns that the model takes in an episode."""
    max_turn_tokens: Annotated[PositiveInt | None, Is.PROBED] = None
    """The most tokens in one of the model's turns. `max_response_tokens` bounds their sum."""
    importance_cap: Annotated[PositiveFloat, _NATIVE] = 2.0
    """Ceiling of the importance weights that correct `vllm` and `replay` responses."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1), Is.FREE_ON_RESUME, _NO_VLLM] = 0.5
    """Share of the GPU, or of a trial's part of it, that vLLM may take."""

    @property
    def turn_tokens(self) -> int:
        return min(self.max_turn_tokens or self.max_response_tokens, self.max_response_tokens)

    @property
    def truncates(self) -> bool:
        """Whether responses come from only a part of the policy's distribution."""
        return self.top_p < 1 or self.top_k > 0
