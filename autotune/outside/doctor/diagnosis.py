"""What the doctor concludes from a log."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from autotune.outside.logs.ending import Crash, Ended
from autotune.outside.logs.keys import KeyUse
from autotune.outside.logs.log_format import LoggedCheckpoint
from autotune.watchdog.history import History
from autotune.watchdog.verdict import Verdict

Health = Literal["healthy", "degraded", "stalled", "collapsed"]


class Stretch(NamedTuple):
    first: int
    last: int
    reward: float


@dataclass(frozen=True)
class Diagnosis:
    format: str
    records: int
    first_step: int | None
    last_step: int | None
    keys: list[KeyUse]
    logged_keys: frozenset[str]
    """All of them, used or not."""
    history: History
    verdict: Health
    grounds: list[Verdict]
    """The finding that decides the verdict, then those that bear it out."""
    warnings: list[Verdict]
    """The other troubles that stand at the end of the log."""
    problems: list[str]
    """What the trainer itself found wrong with its model."""
    last_good_step: int | None
    """The last record before the onset; or the last of all, if there is no trouble."""
    newest_sound_step: int
    """The last step after which the weights were still sound."""
    best_stretch: Stretch | None
    """Where the reward was best before the trouble."""
    checkpoint: LoggedCheckpoint | None
    """The newest with sound weights."""
    settings: dict[str, str]
    """As the job printed them, by the last part of each name."""
    ended: Ended
    failure: Crash | None
    findings: list[Verdict]
    notices: list[str]

    @property
    def trouble(self) -> Verdict | None:
        return next(iter(self.grounds), None)

    @property
    def sound(self) -> bool:
        return self.verdict == "healthy" and self.failure is None

    @property
    def resumable(self) -> bool:
        """Whether the way on is from a checkpoint, if there is one."""
        return not self.sound and self.verdict != "stalled" and self.records > 0
