"""Held-out figures and their standard errors.

The responses to one prompt are alike, so they are no independent samples. Every figure is therefore
worked out for each prompt first, and its error is that of a mean over prompts.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch

from trainer.config import EvalConfig
from trainer.interface import filled

_ROUNDING = 1e-6
"""Weights that add up to the passing reward may fall short of it by this much."""


def prompt_means(values: Sequence[float], n: int) -> tuple[float, ...]:
    """The mean of each prompt's `n` values, as far as they are finite; NaN if none is."""
    finite = ([value for value in own if math.isfinite(value)] for own in _by_prompt(values, n))
    return tuple(fmean(own) if own else math.nan for own in finite)


def prompt_scores(rewards: Sequence[float], n: int) -> tuple[float, ...]:
    """What each prompt adds to the score; all NaN if no response was scored."""
    return prompt_means(filled(rewards) if any(map(math.isfinite, rewards)) else rewards, n)


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    valid = torch.tensor([value for value in values if math.isfinite(value)], dtype=torch.float64)
    error = float(valid.std()) / math.sqrt(len(valid)) if len(valid) > 1 else 0.0
    return float(valid.mean()), error


def pass_at(k: int, passed: int, n: int) -> float:
    """The chance that one of `k` responses passes, without bias (Chen et al., 2021)."""
    return 1 - math.comb(n - passed, k) / math.comb(n, k)


def named_figures(
    values: Sequence[float],
    components: Sequence[Mapping[str, float]],
    sets: Sequence[str],
    config: EvalConfig,
) -> dict[str, float]:
    """`Evaluation.named`. `sets` has each prompt's. A response without a reward has not passed."""
    n, bar = config.n, config.pass_reward - _ROUNDING
    rewards = prompt_scores(values, n)
    passed = [sum(value >= bar for value in own) for own in _by_prompt(values, n)]
    by_prompt: dict[str, Sequence[float]] = {}
    for name in filter(None, dict.fromkeys(sets)):
        by_prompt[f"score/{name}"] = [
            r for r, own in zip(rewards, sets, strict=True) if own == name
        ]
    for name in dict.fromkeys(name for own in components for name in own):
        column = [own.get(name, math.nan) for own in components]
        by_prompt[f"val_reward/{name}"] = prompt_means(column, n)
    for k in config.pass_ks:
        by_prompt[f"pass@{k}"] = [pass_at(k, count, n) for count in passed]
    figures: dict[str, float] = {}
    for name, each in by_prompt.items():
        if any(map(math.isfinite, each)) and any(map(math.isfinite, rewards)):
            figures[name], figures[f"error/{name}"] = mean_and_error(each)
    return figures


def _by_prompt(values: Sequence[float], n: int) -> list[Sequence[float]]:
    return [values[start : start + n] for start in range(0, len(values), n)]
