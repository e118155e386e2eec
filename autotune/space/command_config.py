"""Settings under `outside`, for a trainer that `command` starts."""

from trainer.section import Section


class CommandConfig(Section):
    resume_command: tuple[str, ...] | None = None
    """Restarts the trainer from a checkpoint. Without it, the watchdog can only stop the run."""
