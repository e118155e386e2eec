"""Settings under `watchdog`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from autotune.watchdog.thresholds import Raise, TableConfig
from trainer.section import Is, Section


class DetectorConfig(Section):
    sigmas: float = Field(default=4.0, gt=0, le=100)
    """How many standard errors of the run's own noise a change must exceed. Lower acts earlier."""


class GuardConfig(Section):
    form: Literal["auto", "undo", "early_stop", "off"] = "auto"
    """`auto` and `undo` copy the state before each step, so that it can be undone. `early_stop`
    needs no copy: it only skips the remaining mini-batches."""
    max_copy_gb: PositiveFloat = 8.0
    """The largest trainable state that is copied with its optimizers. Of a larger one only the
    weights are copied, at 4 bytes a parameter."""
    target_kl: PositiveFloat | None = None
    """The update KL to aim for in every step, in nats per token. If unset, it follows the model's
    entropy and the length of the run."""
    max_lr_factor: Raise = 1.0
    """The learning rate climbs no higher than this many times the configured one."""


class GateConfig(Section):
    max_steps: NonNegativeInt = 30
    """Steps for which learning pauses before a changed reward is accepted; 0 never pauses."""


class RecoveryConfig(Section):
    max_rollbacks: NonNegativeInt = 3
    """Rollbacks in one run. When another is called for, the run stops."""


class SnapshotConfig(Section):
    keep: Annotated[int, Field(ge=2)] = 6
    """Snapshots to roll back to, spaced ever wider into the past, the starting one included.
    The best validated policy is kept beside them."""
    every_steps: PositiveInt = 2
    """Steps between snapshots, at the least."""
    memory_gb: PositiveFloat = 16.0
    """Snapshots that would need more host memory than this are kept on disk."""


class HealthConfig(Section):
    sigmas: PositiveFloat = 3.0
    """Standard errors, paired by prompt, by which a policy must trail to be rolled back."""
    far_drift: PositiveFloat = 1.0
    """A policy that has moved this far from the starting model, in nats per token, is healthy only
    if it has a gain to show for it. With a learned reward, it is over-optimised."""
    max_forgetting: Annotated[float, Field(gt=1)] = 1.9
    """With a learned reward, a policy is over-optimised once its perplexity on text that it never
    trained on is this many times the starting model's."""


class WatchdogConfig(Section):
    mode: Annotated[Literal["auto", "table", "observe", "off"], Is.BASIC] = "auto"
    """`auto` acts with judgement, `table` literally; `observe` only records; `off` runs no rule."""
    reward_kind: Literal["auto", "learned", "checked"] = "auto"
    """A learned reward can be over-optimised, so drift is limited; with a checked one it is only
    reported. `auto` tells them apart by the reward's settings and values."""
    table: TableConfig = TableConfig()
    detectors: DetectorConfig = DetectorConfig()
    guard: GuardConfig = GuardConfig()
    gate: GateConfig = GateConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    snapshots: SnapshotConfig = SnapshotConfig()
    health: HealthConfig = HealthConfig()
