"""From scored responses to what the policy and the critic learn from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.algorithms.advantages import gae, grpo, whiten
from trainer.algorithms.config import AdvantageConfig
from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.shaping import Moments, on_last_token, overlong_penalty
from trainer.config import TrainerConfig
from trainer.step.batch import Rollouts
from trainer.step.settings import StepSettings


@dataclass(frozen=True)
class Targets:
    advantages_BT: Tensor
    values_BT: Tensor
    """Zero without a critic, as are the returns."""
    returns_BT: Tensor


def shaped_rewards(
    batch: Rollouts, config: TrainerConfig, settings: StepSettings, moments: Moments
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


def reference_kl(batch: Rollouts, settings: StepSettings) -> Tensor:
    """By the reward's estimator, which is also what the controller follows. Padding holds 0."""
    old_BT, reference_BT = batch.old_logprobs_BT, batch.reference_logprobs_BT
    return estimate_kl(old_BT, reference_BT, settings.reward_estimator) * batch.sequences.mask_BT


def ppo_targets(
    rewards_BT: Tensor, values_BT: Tensor, mask_BT: Tensor, config: AdvantageConfig
) -> Targets:
    advantages_BT, returns_BT = gae(rewards_BT, values_BT, mask_BT, config.gamma, config.lam)
    return Targets(whiten(advantages_BT, mask_BT), values_BT, returns_BT)


def grpo_targets(rewards_BT: Tensor, groups_B: Tensor, config: AdvantageConfig) -> Targets:
    """Responses without a sibling, as when PPO falls back to GRPO, are compared with each other."""
    groups_B = torch.where(torch.bincount(groups_B)[groups_B] > 1, groups_B + 1, 0)
    advantages_B = grpo(rewards_BT.sum(1), groups_B, config.divide_by_std)
    advantages_B = advantages_B * (torch.bincount(groups_B)[groups_B] > 1)
    zeros_BT = torch.zeros_like(rewards_BT)
    return Targets(advantages_B[:, None].expand_as(rewards_BT), zeros_BT, zeros_BT)
