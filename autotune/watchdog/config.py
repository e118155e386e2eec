"""Settings under `watchdog`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from autotune.watchdog.thresholds import Cut, DetectorConfig, Raise, TableConfig
from trainer.section import Is, Section


class GuardConfig(Section):
    form: Literal["auto", "undo", "early_stop", "off"] = "auto"
    """`auto` and `undo` copy the state before each step, so that it can be undone. `early_stop`
    needs no copy: it only skips the remaining mini-batches."""
    max_copy_gb: PositiveFloat = 8.0
    """The largest trainable state that is copied with its optimizers. Of a larger one only the
    weights are copied, at 4 bytes a parameter."""
    target_kl: PositiveFloat = 0.005
    """The update KL that the guard aims for when it resizes a step, in nats per token."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Adam's first steps are its largest, so the target starts higher, by as much as this first
    decay rate implies. 0 gives no such allowance."""
    cut_above: Raise = 3.0
    """Two steps in a row at this many times the target are kept, and the learning rate is cut."""
    cut_by: Raise = 1.5
    """What the learning rate is divided by when it is cut."""
    undo_above: Raise = 6.0
    """A step this many times the target is undone, or stopped early."""
    rollback_above: Raise = 15.0
    """Without a copy to undo to, a step this many times the target rolls back."""
    deepest_cut: Cut = 0.1
    """One step never multiplies the learning rate by less than this."""
    climb_below: Cut = 0.4
    """After a step under this share of the target, the learning rate climbs."""
    climb_by: Raise = 1.15
    """What the learning rate is multiplied by when it climbs."""
    max_lr_factor: Raise = 1.0
    """The learning rate climbs no higher than this many times the configured one."""
    max_retries: PositiveInt = 8
    """Undone tries in a row before the run stops."""

    @model_validator(mode="after")
    def _limits_are_in_order(self) -> Self:
        if not self.cut_above <= self.undo_above <= self.rollback_above:
            raise ValueError("cut_above, undo_above and rollback_above must rise in that order")
        return self


class GateConfig(Section):
    max_steps: NonNegativeInt = 30
    """Steps for which a reward that jumped is distrusted before its new level is accepted;
    0 turns the gate off."""
    sigmas: PositiveFloat = 4.0
    """A change in the reward must exceed this many times its step-to-step noise."""
    min_jump: PositiveFloat = 0.3
    """It must also exceed this share of the range of the rewards seen so far."""
    rescore_steps: PositiveInt = 4
    """Twelve known responses are scored again this often, and whenever the mean reward lurches."""
    outlier_ranges: PositiveFloat = 10.0
    """A reward this many ranges outside that range is an outlier. It is clipped, unless the
    response earns it again."""
    max_invalid: Cut = 0.5
    """A batch in which more than this share of the rewards failed is not learned from."""


class RecoveryConfig(Section):
    max_rollbacks: NonNegativeInt = 3
    """Rollbacks in one run. The next alarm stops it."""
    probation_steps: PositiveInt = 8
    """Steps that a remedy gets to show that it helped."""
    cooldown_steps: NonNegativeInt = 8
    """Steps before one rule changes a knob again."""
    lr_factor: Cut = 0.5
    """What a rollback multiplies the learning rate by."""
    drift_factor: Raise = 4.0
    """What a rollback for degenerate text or a hacked reward multiplies the KL coefficient by."""
    drift_min_coef: PositiveFloat = 0.05
    """The least KL coefficient after such a rollback."""
    min_coef: PositiveFloat = 0.001
    """What a KL coefficient of 0 is raised to."""
    max_coef_factor: Raise = 4.0
    """The ceiling for `kl_high` and `kl_elevated`: the most that their raises multiply to."""


class SnapshotConfig(Section):
    keep: Annotated[int, Field(ge=2)] = 6
    """Snapshots to roll back to, spaced ever wider into the past, the starting one included.
    The best validated policy is kept beside them."""
    every_steps: PositiveInt = 2
    """Steps between snapshots, at the least."""
    max_time_share: Cut = 0.05
    """Large snapshots are taken less often where they would cost more than this share of time."""
    timed_above_gb: PositiveFloat = 1.0
    """Smaller snapshots ignore the clock, so that their runs repeat exactly."""
    memory_gb: PositiveFloat = 16.0
    """Snapshots that would need more host memory than this are kept on disk."""


class HealthConfig(Section):
    sigmas: PositiveFloat = 3.0
    """Standard errors, paired by prompt, by which a policy must trail to be clearly worse."""
    return_sigmas: PositiveFloat = 2.0
    """Standard errors by which the last policy must trail for an earlier one to be returned."""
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


def pace_key(auto_lr: bool) -> str:
    """The key that sets how large a run's steps are, for advice to name."""
    return "watchdog.guard.target_kl" if auto_lr else "actor.lr"
