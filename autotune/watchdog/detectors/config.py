"""Settings under `watchdog.detectors`."""

from pydantic import Field

from trainer.section import Section


class DetectorConfig(Section):
    sigmas: float = Field(default=4.0, gt=0, le=100)
    """How many standard errors of the run's own noise a change must exceed. Lower acts earlier."""
    falling_share: float = Field(default=0.25, gt=0, le=1)
    """The share of its best level that reward or validation score must lose to be falling."""
    collapse_share: float = Field(default=0.4, gt=0, le=1)
    """The share of its best level that reward must lose, and keep losing, to have collapsed."""
    entropy_factor: float = Field(default=3.0, gt=1)
    """The factor, up or down, by which entropy must leave its recent level."""
    length_factor: float = Field(default=1.6, gt=1)
    """The factor, up or down, by which response length must leave its recent level."""
    kl_factor: float = Field(default=4.0, gt=1)
    """The factor by which reference KL must jump above its recent level."""
    gradient_factor: float = Field(default=10.0, gt=1)
    """The factor by which the gradient norm must stay above its recent level."""
    negative_kl: float = Field(default=0.02, gt=0)
    """How far below zero reference KL must stay, in nats per token."""
    engine_kl: float = Field(default=0.02, gt=0)
    """The largest ordinary KL between the rollout engine and the trainer, in nats per token."""
    repetition: float = Field(default=0.3, gt=0, le=1)
    """The rise in repetition over the starting model's that makes text degenerate."""
    diversity: float = Field(default=0.3, gt=0, lt=1)
    """The share of the starting model's diversity below which text is degenerate."""
    stalled_steps: int = Field(default=20, ge=2, le=256)
    """Steps with nothing to learn from, after which a run has stalled."""
