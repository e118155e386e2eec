"""What the doctor concludes from a log."""

from dataclasses import dataclass, field
from typing import Literal

from autotune.outside.logs.ending import Crash, Ended
from autotune.outside.logs.keys import KeyUse
from autotune.outside.logs.log_format import LoggedCheckpoint
from autotune.watchdog.verdict import Verdict

Health = Literal["healthy", "degraded", "stalled", "collapsed"]


@dataclass
class OnsetContext:
    """The run around an onset. It is taken at the time, since the history moves on."""

    last_good_step: int | None = None
    lr: float | None = None
    """The learning rate that was in force at the onset."""
    peak_lr: float | None = None
    """The highest before it."""
    kl_coef: float | None = None
    longest_response: float | None = None
    responses_differ: bool = False
    """Whether responses to one prompt got different rewards."""
    start: dict[str, float] = field(default_factory=dict)
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    end: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    format: str
    records: int
    first_step: int | None
    last_step: int | None
    keys: list[KeyUse]
    logged_keys: frozenset[str]
    """All of them, used or not."""
    verdict: Health
    summary: str
    trouble: Verdict | None
    """The finding that decides the verdict."""
    warnings: list[Verdict]
    """The other troubles that stand at the end of the log."""
    not_finite: list[str]
    """The signals whose last value is NaN or infinite."""
    gained: bool
    """Whether the reward or the validation score rose beyond its noise."""
    context: OnsetContext
    newest_sound_step: int
    """The last step after which the weights were still sound."""
    checkpoint: LoggedCheckpoint | None
    """The newest from before the onset; or, for a sound run that crashed, the newest of all."""
    settings: dict[str, str]
    """As the job printed them, by the last part of each name."""
    ended: Ended
    failure: Crash | None
    findings: list[Verdict]
    notices: list[str]

    @property
    def sound(self) -> bool:
        return self.verdict == "healthy" and self.failure is None

    @property
    def resumable(self) -> bool:
        """Whether the way on is from a checkpoint, if there is one."""
        return not self.sound and self.verdict != "stalled" and self.records > 0
