"""Supervises a trainer that is not ours, through the `command` that starts it."""

from autotune.config.run_config import RunConfig
from autotune.drivers.command.placeholders import check_command, reaches
from autotune.drivers.command.saves import Saves
from autotune.drivers.command.supervisor import CommandRun
from autotune.drivers.run import Run
from autotune.store.run_folder import RunFolder

__all__ = ["check_command", "discard_checkpoints", "open_command_run", "reaches"]


def open_command_run(config: RunConfig, folder: RunFolder) -> Run:
    return CommandRun(config, folder)


def discard_checkpoints(folder: RunFolder) -> None:
    """Delete whatever an outside trainer saved in `folder`, but not its logs."""
    Saves(folder).discard()
