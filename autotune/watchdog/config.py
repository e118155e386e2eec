"""Settings under `watchdog`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.section import Is, Section

Raise = Annotated[float, Field(ge=1)]
Cut = Annotated[float, Field(gt=0, le=1)]


class TableConfig(Section):
    check_steps: Annotated[int, Field(ge=2, le=64)] = 4
    """Steps in one check. The rules read the mean of a check."""
    warmup_steps: NonNegativeInt = 10
    """`kl_low` and `critic_unfit` wait this long."""
    kl_high: PositiveFloat = 0.15
    """Mean KL above this raises the coefficient."""
    kl_high_factor: Raise = 1.5
    """What `kl_high` multiplies the coefficient by."""
    kl_elevated: PositiveFloat = 0.10
    """Mean KL from this up to `kl_high` raises the coefficient a little."""
    kl_elevated_factor: Raise = 1.2
    """What `kl_elevated` multiplies the coefficient by, and what `auto` relaxes it by."""
    kl_runaway: PositiveFloat = 0.2
    """KL that stays above this switches to the fixed controller, and then stops the run."""
    kl_runaway_checks: Annotated[int, Field(ge=1, le=32)] = 5
    """Checks in a row before the switch, and again before the stop."""
    kl_critical: PositiveFloat = 0.3
    """Mean KL above this rolls back."""
    kl_low: PositiveFloat = 0.01
    """Mean KL below this, after warm-up, lowers the target."""
    kl_low_factor: Cut = 0.8
    """What `kl_low` multiplies the target KL by."""
    kl_unsteady: PositiveFloat = 0.08
    """Mean KL above this lowers the learning rate, if it also varies between steps."""
    kl_unsteady_spread: PositiveFloat = 0.02
    """The standard deviation of KL within a check that counts as unsteady."""
    kl_unsteady_factor: Cut = 0.8
    """What `kl_unsteady` multiplies the learning rate by."""
    kl_variance: PositiveFloat = 0.05
    """Variance of KL between responses above this switches the estimator to `k3+`."""
    entropy_low: PositiveFloat = 0.2
    """Entropy below this turns the entropy bonus on."""
    entropy_note: PositiveFloat = 1.0
    """Entropy below this is noted."""
    entropy_coef: PositiveFloat = 0.01
    """The entropy bonus that `entropy_low` sets."""
    collapse_entropy: PositiveFloat = 0.1
    """Entropy below this, with KL above `kl_high`, is a collapse."""
    collapse_fall: Cut = 0.4
    """So is a reward that stays this share below its peak for two checks."""
    collapse_factor: Raise = 2.0
    """What a collapse multiplies the KL coefficient by."""
    reward_variance: PositiveFloat = 2.0
    """Variance of the raw reward above this rolls back."""
    reward_hacking: float = 5.0
    """A reward above this, or a rising one, rolls back if the text degenerates."""
    reward_flat_checks: Annotated[int, Field(ge=1, le=32)] = 3
    """The reward is flat when this many checks were no better than as many before them."""
    reward_flat_factor: Cut = 0.9
    """What `reward_flat` multiplies the learning rate by."""
    max_epochs: PositiveInt = 4
    """`reward_flat` adds one epoch at a time, up to this many."""
    value_loss: PositiveFloat = 0.5
    """Value loss above this, after warm-up, is reported."""
    explained_variance: float = 0.8
    """So is an explained variance below this."""
    critic_diverged_factor: Raise = 10.0
    """The critic has diverged when its loss is this many times both its own lowest value and the
    variance of the reward."""
    perplexity_factor: Raise = 1.5
    """Validation perplexity this many times the starting one rolls back."""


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
