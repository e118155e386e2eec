"""Settings under `rollout`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from trainer.section import Inert, Is, Section

_NATIVE = Inert(lambda run: run.rollout.engine == "native", "native samples need no correction")
_NO_VLLM = Inert(lambda run: run.rollout.engine != "vllm", "the engine is not vLLM")


class RolloutConfig(Section):
    engine: Annotated[Literal["native", "vllm", "replay"], Is.BASIC] = "native"
    """`native` samples from the policy, `vllm` through vLLM, `replay` reads stored responses."""
    n: Annotated[PositiveInt, Is.BASIC] = 1
    """Responses to each prompt. GRPO needs at least 2."""
    max_response_tokens: Annotated[PositiveInt, Is.BASIC, Is.PROBED] = 512
    """Sampling stops here if the model has not ended the text."""
    temperature: Annotated[PositiveFloat, Is.BASIC, Is.PROBED] = 1.0
    """Sampling temperature. Log-probabilities are taken at the same one."""
    importance_cap: Annotated[PositiveFloat, _NATIVE] = 2.0
    """Ceiling of the importance weights that correct `vllm` and `replay` responses."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1), Is.FREE_ON_RESUME, _NO_VLLM] = 0.5
    """Share of the GPU that vLLM may take."""
