"""Raw rewards, whose scoring the workers divide, and the shaped ones that are learned from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.shaping import Moments, on_last_token, overlong_penalty
from trainer.config import TrainerConfig
from trainer.data.examples import Prompt
from trainer.interface import Notice
from trainer.parallel.group import Group
from trainer.rewards.reward import Reward
from trainer.step.batch import Batch
from trainer.step.settings import StepSettings


class Rewards(NamedTuple):
    values: tuple[float, ...]
    components: Sequence[Mapping[str, float]]
    """For each response, those that apply to it."""


class Scoring:
    def __init__(self, group: Group, notices: list[Notice]) -> None:
        self._group = group
        self._notices = notices

    def __call__(
        self,
        reward: Reward,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        known: Sequence[float | None] = (),
    ) -> Rewards:
        """One value for each text, NaN where the reward failed. `known` ones are not asked for."""
        known = known or [None] * len(texts)
        asked = [row for row, value in enumerate(known) if value is None]
        rows = self._group.share(asked)
        own = [reward.score([prompts[r] for r in rows], [texts[r] for r in rows])] if rows else []
        parts = self._group.gather(own)
        failures = [failure for part in parts for failure in part.failures]
        if failures and self._group.rank == 0:
            message = (
                f"{len(failures)} of {len(asked)} responses could not be scored and were left "
                f"out. The first: {failures[0]}"
            )
            self._notices.append(Notice("invalid_reward", message))
        values = (value for part in parts for value in part.values)
        components = (one for part in parts for one in part.components)
        return Rewards(
            tuple(next(values) if value is None else float(value) for value in known),
            tuple(next(components) if value is None else {} for value in known),
        )


def shaped_rewards(
    batch: Batch, config: TrainerConfig, settings: StepSettings, moments: Moments
) -> tuple[Tensor, Moments]:
    """Each token's reward: clipped, penalized for length, normalized, then charged for KL."""
    reward, mask_BT = config.reward, batch.sequences.mask_BT
    rewards_B = batch.rewards_B
    if settings.knobs.reward_clip is not None:
        rewards_B = rewards_B.clamp(*settings.knobs.reward_clip)
    if reward.missing_eos_penalty:
        rewards_B = rewards_B - reward.missing_eos_penalty * ~batch.ended_B
    if buffer := reward.overlong_buffer_tokens:
        limit = config.rollout.max_response_tokens
        rewards_B = rewards_B - overlong_penalty(
            mask_BT.sum(1), limit, buffer, reward.overlong_penalty
        )
    if reward.normalize:
        moments = moments.including(rewards_B)
        rewards_B = moments.normalize(rewards_B)
    rewards_BT = on_last_token(rewards_B, mask_BT)
    if settings.reward_kl_coef:
        rewards_BT -= settings.reward_kl_coef * reference_kl(batch, settings)
    return rewards_BT, moments


def reference_kl(batch: Batch, settings: StepSettings) -> Tensor:
    """By the reward's estimator, which is also what the controller follows. Padding holds 0."""
    old_BT, reference_BT = batch.old_logprobs_BT, batch.reference_logprobs_BT
    return estimate_kl(old_BT, reference_BT, settings.reward_estimator) * batch.sequences.mask_BT
