"""All that the pilot remembers between steps. It survives rollbacks and resumes."""

from pydantic import BaseModel

from trainer.interface import Knobs


class Probation(BaseModel):
    """A remedy that has yet to show that it helped."""

    rule: str
    step: int
    due_step: int
    signal: str | None = None
    """The signal that an adjustment should move. A rollback has only to hold."""
    sign: int = 1
    before: float = 0.0
    previous: Knobs | None = None
    knobs: list[str] = []
    restored_to: int | None = None


class Suspicion(BaseModel):
    """A stretch of steps in which the reward is not trusted."""

    rule: str
    step: int
    clip: tuple[float, float] | None = None
    """The clip to go back to afterwards."""


class Memory(BaseModel):
    configured: Knobs | None = None
    touched: list[str] = []
    """Knobs that were changed on purpose, and so must survive a restore."""
    interventions: int = 0
    noted: dict[str, int] = {}
    """The last step at which each rule left a note."""
    quiet_until: dict[str, int] = {}
    probations: list[Probation] = []
    rollbacks: int = 0
    coef_factor: float = 1.0
    """What the standing raises by `kl_high` and `kl_elevated` multiply to."""

    lr_ceiling: float | None = None
    """Set by a remedy, so that the step guard does not climb back over it."""
    first_update: int | None = None
    """The `policy_step` of the policy's first update, which a critic's warm-up delays."""
    retries: int = 0
    rates: list[float] = []
    """The learning rates of the newest steps that the guard kept."""
    last_update_kl: float = 0.0
    long_stride: bool = False
    """Whether that was over the limit for a cut."""

    reward_range: tuple[float, float] | None = None
    suspicion: Suspicion | None = None
    trusted_rewards: list[tuple[int, float]] = []
    """The newest trusted steps, each with its mean reward."""
    known_rewards: list[list[float]] = []
    """What the known responses scored, the newest times that the reward was trusted."""
