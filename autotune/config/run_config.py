"""A run's whole config: the trainer's, and what autotune adds around it."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt, field_validator

from autotune.config.changes import parse_changes
from autotune.config.command_config import Arguments, CommandConfig
from autotune.watchdog.config import WatchdogConfig
from trainer.config import TrainerConfig
from trainer.section import Section

Preset = Literal["conservative", "balanced", "aggressive"]


class CheckpointConfig(Section):
    every_steps: PositiveInt = 50
    """Steps between the checkpoints that a run resumes from."""
    every_seconds: PositiveFloat = 900
    """A checkpoint is also written when this long has passed since the last."""
    save_model: bool = True
    """Keep the returned model in the run folder."""


class NotifyConfig(Section):
    command: Arguments | None = None
    """A program and its arguments, run without a shell. It gets the event as JSON on stdin."""
    webhook: str | None = None
    """An address that the event is posted to, as JSON."""
    timeout_s: PositiveFloat = 10
    """How long either may take."""


class RunConfig(TrainerConfig):
    preset: Preset | None = None
    """A named set of KL and watchdog settings, below the file's own."""
    tracking: tuple[Literal["mlflow", "wandb"], ...] = ("mlflow",)
    """The trackers that mirror the folder."""
    changes: tuple[str, ...] = ()
    """Settings that change after a step, as STEP:KEY=VALUE, such as `20:actor.lr=3e-4`."""
    watchdog: WatchdogConfig = WatchdogConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    notify: NotifyConfig = NotifyConfig()
    command: Arguments | None = None
    """An outside trainer to run in place of ours: arguments with placeholders, and no shell."""
    outside: CommandConfig = CommandConfig()

    @field_validator("changes")
    @classmethod
    def _readable_changes(cls, changes: tuple[str, ...]) -> tuple[str, ...]:
        parse_changes(changes)
        return changes

    def conflicts(self) -> list[str]:
        return [] if self.command else super().conflicts()  # another trainer has its own rules
