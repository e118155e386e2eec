"""Everything that decides what a trainer learns. Importing it does not import torch."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from trainer.algorithms.config import (
    NO_CRITIC,
    ActorConfig,
    AdvantageConfig,
    AlgorithmName,
    CriticConfig,
    KLConfig,
)
from trainer.algorithms.registry import algorithm_named
from trainer.data.config import DataConfig
from trainer.models.config import ModelConfig
from trainer.parallel.config import ParallelConfig
from trainer.rewards.config import RewardConfig
from trainer.rollout.config import RolloutConfig
from trainer.section import Is, Section
from trainer.tasks.defaults import TASK_TOOLS


class EvalConfig(Section):
    prompts: Annotated[PositiveInt, Is.BASIC, Is.PROMPTS] = 128
    """Most prompts in each of the validation and test sets."""
    every_steps: Annotated[PositiveInt | None, Is.BASIC] = None
    """Steps between validations; a quarter of the run if unset."""
    greedy: Annotated[bool, Is.SAMPLING] = False
    """Take the likeliest token instead of sampling with fixed random numbers."""
    n: PositiveInt = 1
    """Responses to each held-out prompt. More make the score less noisy, and give pass@k."""
    pass_reward: float = 1.0
    """For pass@k, the lowest raw reward that counts as right."""

    @property
    def pass_ks(self) -> list[int]:
        """The K for which pass@K is reported: with several responses, the powers of 2, and `n`."""
        powers = {2**power for power in range(self.n.bit_length())}
        return sorted({*powers, self.n}) if self.n > 1 else []


class TrainerConfig(Section):
    task: Annotated[str | None, Is.BASIC, Is.PROBED, Is.PROMPTS, Is.NOT_EXPORTED] = None
    """A built-in set of defaults: `sentiment`, `arithmetic`, `calculator` or `gsm8k`."""
    seed: Annotated[NonNegativeInt, Is.BASIC] = 0
    """Seeds the order of the data, sampling and new weights. Evaluation does not depend on it."""
    steps: Annotated[PositiveInt, Is.BASIC] = 100
    """Length of the run. Steps that are rolled back count."""
    epochs: Annotated[PositiveInt | None, Is.BASIC] = None
    """Length of the run in passes over the training prompts, in place of `steps`."""
    algorithm: Annotated[AlgorithmName, Is.BASIC, Is.CODE] = "ppo"
    """The advantage estimator. `ppo` learns a critic; `grpo`, `rloo` and `reinforce++-baseline`
    compare the responses to one prompt; `reinforce++` needs neither. Or your own `file.py:name`.
    If unset, it is `ppo` in a config that sets a critic's key or is written for verl."""
    workers: Annotated[PositiveInt, Is.BASIC, Is.FREE_ON_RESUME] = 1
    """Processes that share one run."""
    strategy: Annotated[Literal["ddp", "fsdp2"], Is.BASIC, Is.FREE_ON_RESUME] = "ddp"
    """With several workers, `ddp` copies the model to each and `fsdp2` shards it."""
    model: Annotated[ModelConfig, Is.PROBED] = ModelConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    reward: RewardConfig = RewardConfig()
    actor: ActorConfig = ActorConfig()
    critic: Annotated[CriticConfig, NO_CRITIC] = CriticConfig()
    kl: KLConfig = KLConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    eval: Annotated[EvalConfig, Is.NOT_EXPORTED] = EvalConfig()
    parallel: Annotated[ParallelConfig, Is.FREE_ON_RESUME] = ParallelConfig()

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if conflicts := self.conflicts():
            raise ValueError("; ".join(conflicts))
        return self

    @property
    def tools(self) -> tuple[str, ...]:
        """As with a reward, the task's own stay out of the config."""
        own = self.rollout.tools
        return TASK_TOOLS.get(self.task or "", ()) if own is None else own

    @property
    def order_seed(self) -> int | None:
        return self.seed if self.data.shuffle else None

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.rollout.environment)

    @property
    def episode_tokens(self) -> int:
        """The most in one row. The opening and each observation may be as long as a prompt."""
        prompts = 1 + self.rollout.max_turns * self.has_episodes
        return prompts * self.data.max_prompt_tokens + self.rollout.max_response_tokens

    def conflicts(self) -> list[str]:
        """The settings that cannot go together, each with its fix."""
        return [*self._batch_conflicts(), *self._learning_conflicts(), *self._memory_conflicts()]

    def _batch_conflicts(self) -> Iterator[str]:
        mini, batch = self.actor.mini_batch_size, self.data.batch_size
        if mini is not None and mini > batch:
            yield (
                f"`actor.mini_batch_size` ({mini}) is larger than `data.batch_size` ({batch}): "
                "both count prompts"
            )
        # Replay takes however many responses are stored.
        if self.rollout.n == 1 and self.rollout.engine != "replay":
            if (algorithm := algorithm_named(self.algorithm)).needs_groups:
                yield (
                    f"{algorithm.title} compares the responses to one prompt: set `rollout.n` to "
                    "2 or more"
                )
            elif self.advantage.filter_groups:
                yield "`advantage.filter_groups` needs groups: set `rollout.n` to 2 or more"
        if self.has_episodes and self.rollout.engine == "replay":
            yield "`rollout.engine: replay` cannot learn from episodes; use them as demonstrations"
        if self.eval.greedy and self.eval.n > 1:
            yield "`eval.greedy` gives the same response `eval.n` times: unset one of them"
        buffer, limit = self.reward.overlong_buffer_tokens, self.rollout.max_response_tokens
        if buffer > limit:
            yield (
                f"`reward.overlong_buffer_tokens` ({buffer}) is larger than "
                f"`rollout.max_response_tokens` ({limit})"
            )

    def _learning_conflicts(self) -> Iterator[str]:
        if (clip := self.reward.clip) and clip[0] >= clip[1]:
            yield f"`reward.clip` is [{clip[0]:g}, {clip[1]:g}], but must go from low to high"
        if not algorithm_named(self.algorithm).needs_critic:
            return
        if self.critic.shared and self.critic.path is not None:
            yield "`critic.path` names a separate critic: unset it, or set `critic.shared` to false"
        if self.epochs is None and self.critic.warmup_steps >= self.steps:
            yield (
                f"`critic.warmup_steps` ({self.critic.warmup_steps}) leaves none of the "
                f"{self.steps} `steps` for the policy"
            )

    def _memory_conflicts(self) -> Iterator[str]:
        if self.parallel.offload and self.strategy != "fsdp2":
            yield "`parallel.offload` needs `strategy: fsdp2`"
        if self.model.quantization:
            if not (self.model.lora_rank or self.model.adapter):
                yield "`model.quantization` freezes the weights, so it needs `model.lora_rank`"
            if self.strategy == "fsdp2" and self.workers > 1:
                yield "`fsdp2` cannot shard the weights of `model.quantization`: use `ddp`"
            if self.rollout.engine == "vllm":
                yield "vLLM would sample without `model.quantization`: use `rollout.engine: native`"
