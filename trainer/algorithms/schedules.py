"""Values that move over the run. `step` counts the steps already taken, so it starts at 0."""

import math

from trainer.algorithms.config import OptimizerConfig


def lr_factor(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """Warm-up starts one step in: at a rate of zero, the first rollouts would be wasted."""
    warmup = config.lr_warmup_steps or int(config.lr_warmup_ratio * total_steps)
    if step < warmup:
        return (step + 1) / warmup
    if config.lr_schedule == "constant":
        return 1.0
    progress = min((step - warmup) / max(total_steps - warmup, 1), 1.0)
    floor = config.min_lr_ratio
    return floor + (1 - floor) * 0.5 * (1 + math.cos(math.pi * progress))


def linear(value: float, start: float, end: float | None, step: int, total_steps: int) -> float:
    """The line from `start` to `end`, scaled by however far `value` was steered from `start`."""
    if end is None:
        return value
    progress = min(step / max(total_steps - 1, 1), 1.0)
    planned = start + (end - start) * progress
    return planned * value / start if start else planned + value
