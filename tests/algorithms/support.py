"""The estimators and losses, called with plain tensors."""

from pkgutil import resolve_name

import torch

from trainer.algorithms.base import AdvantageInputs, LossInputs
from trainer.algorithms.config import AdvantageConfig
from trainer.algorithms.losses import clip
from trainer.algorithms.registry import ALGORITHMS


def advantages(algorithm, rewards, mask, groups, **config):
    estimate = resolve_name(f"trainer.algorithms.advantages.{ALGORITHMS[algorithm].estimator}")
    values = torch.zeros_like(rewards)
    return estimate(AdvantageInputs(rewards, mask, groups, values, AdvantageConfig(**config)))[0]


def grpo(returns, groups, divide):
    mask = torch.ones(len(returns), 1, dtype=torch.bool)
    return advantages("grpo", returns[:, None], mask, groups, divide_by_std=divide)[:, 0]


def policy_loss(logprobs, old_logprobs, advantages, config):
    return clip.policy_loss(LossInputs(logprobs, old_logprobs, advantages, config))
