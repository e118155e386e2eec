"""Opens a run on a folder, with the driver that its config calls for."""

from autotune.config.loading import dump_config, flatten
from autotune.config.run_config import RunConfig
from autotune.config.secret_settings import remember_settings
from autotune.run.protocols import Run
from autotune.store.run_folder import RunFolder


def open_run(config: RunConfig, folder: RunFolder, *, keep: bool = False) -> Run:
    """Start a run, or resume it from its checkpoint. One that has finished would start afresh."""
    remember_settings(flatten(config))  # a trial's process has not read the config itself
    folder.write_config(dump_config(config, folder.path))
    if config.command is not None:
        from autotune.outside.command.run import CommandRun

        return CommandRun(config, folder)
    from autotune.run.own_run import OwnRun
    from trainer.build import build_learner

    return OwnRun(config, folder, build_learner, keep=keep)
