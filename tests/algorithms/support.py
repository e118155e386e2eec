"""The estimators and losses, called with plain tensors."""

import torch

from trainer.algorithms.base import AdvantageInputs, LossInputs
from trainer.algorithms.config import AdvantageConfig
from trainer.algorithms.loading import load_estimator, load_loss


def advantages(algorithm, rewards, mask, groups, **config):
    values = torch.zeros_like(rewards)
    inputs = AdvantageInputs(rewards, mask, groups, values, AdvantageConfig(**config))
    return load_estimator(algorithm)(inputs).advantages_BT


def grpo(returns, groups, divide):
    mask = torch.ones(len(returns), 1, dtype=torch.bool)
    return advantages("grpo", returns[:, None], mask, groups, divide_by_std=divide)[:, 0]


def policy_loss(logprobs, old_logprobs, advantages, config, mask=None):
    mask = torch.ones_like(logprobs, dtype=torch.bool) if mask is None else mask
    inputs = LossInputs(logprobs, old_logprobs, old_logprobs, advantages, mask, config)
    return load_loss(config.loss)(inputs)
