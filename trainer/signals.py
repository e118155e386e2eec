"""What one training step shows, whichever trainer took it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

_NAMED = re.compile(r"(error/)?((reward|score|val_reward)/.|pass@\d+$)")


@dataclass(frozen=True, slots=True)
class Signals:
    """One step's measurements. `None` means not measured; NaN means measured and not finite.

    Every KL and entropy is in nats per response token.
    """

    step: int
    """Steps so far. It never rewinds. Step 0 holds only the starting model's validation."""
    policy_step: int | None = None
    """Steps that the current weights have taken. It rewinds with a rollback."""

    reward: float | None = None
    """Mean raw reward, before clipping and penalties."""
    reward_variance: float | None = None
    """Variance of the raw reward between responses."""
    reward_min: float | None = None
    """Lowest raw reward."""
    reward_max: float | None = None
    """Highest raw reward."""
    invalid_rewards: float | None = None
    """Share of responses whose reward failed or was not finite. They are not learned from."""
    no_signal_groups: float | None = None
    """Share of prompts whose responses all got the same reward, and that were not taught."""
    taught: float | None = None
    """Share of prompts whose demonstration was taught, since no response was as good."""

    kl: float | None = None
    """Reference KL: the sampling policy against the frozen starting model."""
    kl_variance: float | None = None
    """Variance of reference KL between responses."""
    update_kl: float | None = None
    """KL between the policy before this step and after it. A token that the step raised, or meant
    to lower, counts for at most 1."""
    rounding_kl: float | None = None
    """In half precision, the update KL that rounding alone gives."""
    engine_kl: float | None = None
    """KL between the rollout engine's log-probabilities and the trainer's."""
    effective_sample_size: float | None = None
    """Effective share of the tokens that is left after importance weighting."""
    entropy: float | None = None
    """Mean entropy of the sampling policy."""
    summed_kl: float | None = None
    """Reference KL summed over the response, where a log gives no length to divide it by."""
    summed_entropy: float | None = None
    """Entropy summed over the response, likewise."""

    response_tokens: float | None = None
    """Mean length of a response. In an episode, only the model's own tokens count."""
    truncated: float | None = None
    """Share of responses cut off at the length limit."""
    turns: float | None = None
    """Mean number of the model's turns in an episode."""
    tool_calls: float | None = None
    """Mean number of tool calls in an episode."""
    tool_errors: float | None = None
    """Share of the tool calls, and of an environment's steps, that raised or were malformed."""
    void_turns: float | None = None
    """Share of turns that hold neither a call nor an answer: blank, cut off or malformed."""
    repeated_turns: float | None = None
    """Share of turns that say the same as the one before."""
    turn_limit: float | None = None
    """Share of episodes that `rollout.max_turns` ended."""
    repetition: float | None = None
    """Share of a response that repeats its own earlier text, from 0 to 1."""
    diversity: float | None = None
    """How much responses to different prompts differ, from 0 (all alike) to 1."""

    policy_loss: float | None = None
    """The policy loss, before the KL and entropy terms."""
    value_loss: float | None = None
    """The critic's clipped loss."""
    explained_variance: float | None = None
    """Share of the variance of the returns that the critic explains."""
    clip_fraction: float | None = None
    """Share of tokens whose probability ratio was clipped."""
    grad_norm: float | None = None
    """Norm of the policy's gradient, before clipping."""
    critic_grad_norm: float | None = None
    """Norm of the critic's gradient, before clipping."""

    lr: float | None = None
    """The policy's learning rate in this step, schedule included."""
    kl_coef: float | None = None
    """The KL coefficient in this step."""
    kl_target: float | None = None
    """The controller's target in this step."""

    score: float | None = None
    """Mean raw reward on validation prompts after this step, where it was evaluated."""
    score_error: float | None = None
    """Standard error of `score`."""
    monitor_score: float | None = None
    """Mean of the independent score on the same responses."""
    perplexity: float | None = None
    """Perplexity of the policy on fixed validation text."""
    forgetting: float | None = None
    """Perplexity on text that is never trained on, as a multiple of the starting model's."""
    unscored: float | None = None
    """Share of validation responses that the reward could not score. `score` counts each as a
    penalty as large as any reward, and at least 1."""
    healthy: bool | None = None
    """Whether the evaluated policy was healthy."""

    allocation_failures: int | None = None
    """Allocations that failed in this step, each retried in smaller pieces."""
    step_seconds: float | None = None
    """Time for the step, evaluation aside."""
    host_memory_gb: float | None = None
    """Memory in use on the host, where another trainer logs it."""

    named: Mapping[str, float] = field(default_factory=dict)
    # Measures whose names depend on the run, each under its own key in `metrics.jsonl`:
    # `reward/NAME`, and those of `Evaluation.named`.

    def row(self) -> dict[str, float]:
        """All that was measured, as one flat record."""
        own = {name: getattr(self, name) for name in ("step", "policy_step", *MEASURES)}
        return {**{name: value for name, value in own.items() if value is not None}, **self.named}

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> Self:
        """The reverse of `row`. Keys that it does not know are left out."""
        own = {name: row[name] for name in ("step", "policy_step", *MEASURES) if name in row}
        return cls(**own, named={name: row[name] for name in row if is_named(name)})


MEASURES = tuple(f.name for f in fields(Signals) if f.name not in ("step", "policy_step", "named"))
"""The fields that hold one measurement each."""


def is_named(key: str) -> bool:
    """Whether a key of `metrics.jsonl` belongs in `Signals.named`."""
    return _NAMED.match(key) is not None


def standing_steps(metrics: Sequence[Signals]) -> list[Signals]:
    """The steps that were neither undone nor rolled back."""
    kept: list[Signals] = []
    for one in metrics:
        reached = one.policy_step or 0
        while kept and (kept[-1].policy_step or 0) > reached:
            kept.pop()
        if reached > ((kept and kept[-1].policy_step) or 0):
            kept.append(one)
    return kept
