"""Opens a run on a folder, with the driver that its config calls for."""

from dataclasses import dataclass

from autotune.config.loading import dump_config
from autotune.config.run_config import RunConfig
from autotune.drivers.native.run import OwnRun
from autotune.drivers.run import Run
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult


def open_run(config: RunConfig, folder: RunFolder) -> Run:
    """Start a run, resume it from its checkpoint, or give the result that it already has."""
    result = folder.read_result()
    if result is not None and result.status != "failed":
        folder.checkpoints.remove()
        return _Finished(result)
    folder.write_config(dump_config(config, folder.path))
    if config.command is not None:
        from autotune.drivers.command import open_command_run

        return open_command_run(config, folder)
    from trainer.build import build_learner

    return OwnRun(config, folder, build_learner)


def fork_run(source: RunFolder, target: RunFolder) -> bool:
    """Let `target`, which must be closed, go on from `source`'s checkpoint, if there is one."""
    return source.checkpoints.copy_to(target.checkpoints)


@dataclass(frozen=True)
class _Finished:
    result: RunResult
    state_bytes: int = 0

    @property
    def total_steps(self) -> int:
        return self.result.steps

    def advance(self) -> None:
        return None

    def checkpoint(self) -> None:
        """There is nothing left to go on from."""

    def finish(self, pruned: str | None = None) -> RunResult:
        return self.result

    def close(self) -> None:
        """Nothing was opened."""
