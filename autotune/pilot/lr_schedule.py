"""The learning rates that `actor.lr: auto` used, as a schedule that any trainer can follow."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean, pvariance

from autotune.store.run_records import Incident, Value
from trainer.algorithms.config import ActorConfig
from trainer.algorithms.schedules import lr_factor
from trainer.signals import Signals, standing_steps

FOUND = "auto_lr"
"""The rule of the incident that ends the search for a learning rate."""
KEYS = (
    *("actor.lr", "actor.lr_schedule", "actor.min_lr_ratio"),
    *("actor.lr_warmup_steps", "actor.lr_warmup_ratio"),
)
_WARMUPS = (0, 0.05, 0.1, 0.2, 0.3)
_FLOORS = (1, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02)


def tuned_rates(metrics: Sequence[Signals], incidents: Sequence[Incident]) -> list[float]:
    found = next((one.step for one in incidents if one.rule == FOUND), math.inf)
    return [one.lr for one in standing_steps(metrics) if one.lr and one.step >= found]


def found_schedule(metrics: Sequence[Signals], incidents: Sequence[Incident]) -> dict[str, Value]:
    """The warm-up and cosine nearest to them, on a log scale. Empty if no rate has been found."""
    logs = [math.log(lr) for lr in tuned_rates(metrics, incidents)]
    if not logs:
        return {}

    def peaks(shape: ActorConfig) -> list[float]:
        return [log - math.log(lr_factor(shape, at, len(logs))) for at, log in enumerate(logs)]

    shapes = (
        ActorConfig(
            lr_schedule="constant" if floor == 1 else "cosine",
            min_lr_ratio=floor % 1,
            lr_warmup_steps=int(warmup * len(logs)),
        )
        for warmup, floor in itertools.product(_WARMUPS, _FLOORS)
    )
    best = min(shapes, key=lambda shape: round(pvariance(peaks(shape)), 6))
    best = best.model_copy(update={"lr": float(f"{math.exp(fmean(peaks(best))):.2g}")})
    return {key: getattr(best, key.removeprefix("actor.")) for key in KEYS}
