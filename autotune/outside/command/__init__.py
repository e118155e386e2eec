"""Supervises a trainer that is not ours, through the `command` that starts it."""

from autotune.outside.command.placeholders import check_command, reaches
from autotune.outside.command.restarts import discard_checkpoints

__all__ = ["check_command", "discard_checkpoints", "reaches"]
