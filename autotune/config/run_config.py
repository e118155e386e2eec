"""A run's whole config: the trainer's, and what autotune adds around it."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from autotune.config.changes import parse_changes
from autotune.config.command_config import Arguments, CommandConfig
from autotune.watchdog.config import WatchdogConfig
from trainer.config import TrainerConfig
from trainer.section import Inert, Is, Section

Preset = Literal["conservative", "balanced", "aggressive"]

_OFF = Inert(lambda run: run.watchdog.mode == "off", "the watchdog is off")


class CheckpointConfig(Section):
    every_steps: Annotated[PositiveInt, Is.BASIC] = 50
    """Steps between the checkpoints that a run resumes from."""
    every_seconds: PositiveFloat = 900
    """A checkpoint is also written when this long has passed since the last."""
    save_model: bool = True
    """Keep the returned model in the run folder."""
    keep_gb: NonNegativeFloat = 4
    """A finished `train` keeps its last checkpoint, for `--from`, if it is no larger than this."""


class NotifyConfig(Section):
    command: Annotated[Arguments | None, Is.SECRET] = None
    """A program and its arguments, run without a shell. It gets the event as JSON on stdin."""
    webhook: Annotated[str | None, Is.BASIC, Is.SECRET] = None
    """An address that the event is posted to, as JSON."""
    timeout_s: PositiveFloat = 10
    """How long either may take."""


class RunConfig(TrainerConfig):
    preset: Annotated[Preset | None, Is.BASIC, Is.NOT_EXPORTED] = None
    """A named set of KL and watchdog settings, below the file's own."""
    tracking: Annotated[tuple[Literal["mlflow", "wandb"], ...], Is.BASIC, Is.FREE_ON_RESUME] = (
        "mlflow",
    )
    """The trackers that mirror the folder."""
    changes: tuple[str, ...] = ()
    """Settings that change after a step, as STEP:KEY=VALUE, such as `20:actor.lr=3e-4`."""
    ignore_keys: Annotated[tuple[str, ...], Is.FREE_ON_RESUME] = ()
    """Keys of verl's or of a fork's to train without, as they were written. `*` is a wildcard."""
    accept_changes: Annotated[
        Literal["same_scores", "new_scores"] | None, Is.FREE_ON_RESUME, Is.NOT_EXPORTED
    ] = None
    """Go on in a folder whose data, model or reward code has changed. `same_scores` declares that
    no score is affected; `new_scores` sets the earlier ones aside. It is not saved with the
    config."""
    watchdog: Annotated[WatchdogConfig, _OFF, Is.NOT_EXPORTED] = WatchdogConfig()
    checkpoint: Annotated[CheckpointConfig, Is.FREE_ON_RESUME] = CheckpointConfig()
    notify: Annotated[NotifyConfig, Is.FREE_ON_RESUME] = NotifyConfig()
    command: Annotated[Arguments | None, Is.BASIC, Is.NOT_EXPORTED] = None
    """An outside trainer to run in place of ours: arguments with placeholders, and no shell."""
    outside: Annotated[CommandConfig, Is.NOT_EXPORTED] = CommandConfig()

    @field_validator("changes")
    @classmethod
    def _readable_changes(cls, changes: tuple[str, ...]) -> tuple[str, ...]:
        parse_changes(changes)
        return changes

    @property
    def can_tune_lr(self) -> bool:
        watchdog = self.watchdog
        return watchdog.mode == "auto" and watchdog.guard.form != "off" and not self.command

    def conflicts(self) -> list[str]:
        if self.command and self.kl.controller == "hold":
            return ["only our own trainer has `kl.controller: hold`; use `adaptive` or `fixed`"]
        if self.actor.lr == "auto" and not self.can_tune_lr:
            return [
                "`actor.lr: auto` measures and takes back steps, so it needs `watchdog.mode: auto` "
                "with its guard on, and no `command`; otherwise give a number"
            ]
        return [] if self.command else super().conflicts()  # another trainer has its own rules
