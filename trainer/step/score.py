"""The shaped rewards that are learned from."""

from torch import Tensor

from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.shaping import Moments, on_last_token, overlong_penalty
from trainer.config import TrainerConfig
from trainer.step.batch import Batch
from trainer.step.settings import StepSettings


def shaped_rewards(
    batch: Batch, config: TrainerConfig, settings: StepSettings, moments: Moments
) -> tuple[Tensor, Moments]:
    """Each token's reward: clipped, penalized for length, normalized, then charged for KL."""
    rewards_B = penalized(batch, config, settings)
    if config.reward.normalize:
        moments = moments.including(rewards_B)
        rewards_B = moments.normalize(rewards_B)
    rewards_BT = on_last_token(rewards_B, batch.sequences.mask_BT)
    if settings.reward_kl_coef:
        rewards_BT -= settings.reward_kl_coef * reference_kl(batch, settings)
    return rewards_BT, moments


def penalized(batch: Batch, config: TrainerConfig, settings: StepSettings) -> Tensor:
    reward, rewards_B = config.reward, batch.rewards_B
    if settings.knobs.reward_clip is not None:
        rewards_B = rewards_B.clamp(*settings.knobs.reward_clip)
    if reward.missing_eos_penalty:
        rewards_B = rewards_B - reward.missing_eos_penalty * ~batch.ended_B
    if buffer := reward.overlong_buffer_tokens:
        lengths_B, limit = batch.sequences.mask_BT.sum(1), config.rollout.max_response_tokens
        rewards_B = rewards_B - overlong_penalty(lengths_B, limit, buffer, reward.overlong_penalty)
    return rewards_B


def reference_kl(batch: Batch, settings: StepSettings) -> Tensor:
    """By the reward's estimator, which is also what the controller follows. Padding holds 0."""
    old_BT, reference_BT = batch.old_logprobs_BT, batch.reference_logprobs_BT
    return estimate_kl(old_BT, reference_BT, settings.reward_estimator) * batch.sequences.mask_BT
