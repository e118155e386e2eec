"""Supervises a trainer that is not ours, through the `command` that starts it."""

from autotune.pilot.outside.placeholders import check_command, reaches
from autotune.pilot.outside.saves import Saves
from autotune.pilot.outside.supervisor import CommandRun
from autotune.pilot.run import Run
from autotune.space.run_config import RunConfig
from autotune.store.run_folder import RunFolder

__all__ = ["check_command", "discard_checkpoints", "open_command_run", "reaches"]


def open_command_run(config: RunConfig, folder: RunFolder) -> Run:
    return CommandRun(config, folder)


def discard_checkpoints(folder: RunFolder) -> None:
    """Delete whatever an outside trainer saved in `folder`, but not its logs."""
    Saves(folder).discard()
