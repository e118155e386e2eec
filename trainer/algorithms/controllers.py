"""Controllers that steer the KL coefficient towards a target."""

import math

from trainer.algorithms.config import KLConfig
from trainer.knobs import KLController

# verl's factor turns negative once a step holds five horizons of responses.
_SMALLEST_FACTOR = 0.1


def adapt(coef: float, kl: float, target: float, responses: int, horizon: float) -> float:
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * max(1 + error * responses / horizon, _SMALLEST_FACTOR)


def control(
    controller: KLController,
    coef: float,
    average: float | None,
    *,
    kl: float,
    target: float,
    responses: int,
    config: KLConfig,
) -> tuple[float, float | None]:
    """The next coefficient and the next moving average of KL."""
    if not math.isfinite(kl):
        return coef, average
    average = kl if average is None else config.smoothing * average + (1 - config.smoothing) * kl
    if controller in ("fixed", "hold"):
        return coef, average
    seen = average if controller == "moving_average" else kl
    return adapt(coef, seen, target, responses, config.horizon), average
