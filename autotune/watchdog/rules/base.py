"""The record that holds all that is true of one rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.verdict import Verdict
from autotune.watchdog.view import RunView
from trainer.knobs import Knobs

Cure = Literal[
    "lr", "kl", "length", "entropy_off", "entropy_on", "estimator", "correction", "memory"
]
"""A change that the doctor can put in any trainer's words."""


class Check(NamedTuple):
    """Rules that exclude one another, as `kl_high` and `kl_elevated` do, share one check."""

    detect: Callable[[RunView], Verdict | None]
    needs: tuple[str, ...]
    """It runs on each record that brings one of these signals."""


Remedy = Callable[[Knobs, WatchdogConfig, Verdict], Mapping[str, Any]]
"""A row's new values for the knobs."""


class Cause(NamedTuple):
    text: str
    remedies: tuple[Cure, ...] = ()
    check: str = ""
    """What to look at, where no setting is the cure."""


@dataclass(frozen=True)
class Rule:
    name: str
    detector: Check | None = None
    """Scales with the run's own noise, and gives warnings and alarms."""
    row: Check | None = None
    """The monitoring table's fixed threshold, which gives notes. `table` mode runs only these."""
    remedy: Remedy | None = None
    advice: str = ""
    """What an incident tells the user to do."""
    cause: Cause | None = None
    """The doctor's explanation, where the rule alone settles it."""
    rolls_back: bool = False
    """Whether the table's remedy is a rollback."""
    stops: Callable[[Verdict, WatchdogConfig], bool] = lambda verdict, config: False
    """Whether the table stops the run."""
    after_update: bool = False
    """Whether it reads validation, which sees a step's own weights, and not those before it."""
    behaviour: bool = False
    """Whether it is a change in what the policy does, which explains a falling validation."""
    ruins: bool = False
    """Whether its alarm means that the run has collapsed."""
    logs_only: bool = False
    """Whether only the doctor runs it. A live run has better evidence of its own."""
    title: str = ""
    """What people read, where the words of the name do not say it. Records keep the name."""
