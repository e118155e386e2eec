"""Whether a folder's run may go on under today's config, with today's data, models and code."""

import tempfile
from contextlib import closing
from pathlib import Path

from autotune.config.fingerprints import InputChanges
from autotune.config.layers import leaves
from autotune.config.loading import flatten, load_run_config, with_values
from autotune.config.run_config import RunConfig
from autotune.config.upgrades import written_by_release
from autotune.config.yaml_files import read_yaml
from autotune.pilot.actions import plain_note
from autotune.store.folder import Folder
from autotune.store.ownership import write_folder
from autotune.store.run_folder import RunFolder
from trainer.data.history import History
from trainer.errors import InputError


class Resumption:
    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        """Refuses a folder whose run has other settings, or other inputs that nobody accepted."""
        begun = bool(folder.read_metrics())
        inputs = InputChanges.since(folder.path, [config], [folder.config_path] * begun)
        self.folder, self.inputs = folder, inputs
        self.accept: str | None = None
        """`None` unless there is a change to accept."""
        if not begun:
            return
        if changed := inputs.settings(
            flatten(load_run_config(folder.config_path)), flatten(config)
        ):
            raise InputError(
                f"{folder.path} holds a run with other settings. Resume it with its own, or choose "
                "another folder.\n  " + "\n  ".join(changed)
            )
        result = folder.read_result()
        ended = result is not None and result.status != "failed"
        saved = folder.checkpoints.path.exists() or config.outside.resume_command
        if result and not ended and not saved:
            return  # it starts again, so a mended bug mixes nothing
        if not ended:
            inputs.unrecorded = changed_prompts(config, folder)
        self.inputs.refuse(config.accept_changes, "folder")
        self.accept = config.accept_changes if self.inputs.lines else None
        if ended and self.accept == "new_scores":
            raise InputError(
                f"{folder.path} has finished, and its scores are of the old inputs; choose another "
                f"folder, with --from {folder.path} to go on from its model"
            )

    def with_history(self, config: RunConfig, history: History | None) -> RunConfig:
        """Other data divides in another way, so it is told what the model has seen so far."""
        folder = self.folder
        if self.accept and (saved := folder.checkpoints.read()):
            history = History.read(folder.checkpoints.trainer_path(saved))
        if history:
            write_folder(folder.history_path, history.write)
        if not folder.history_path.exists():
            return config
        return with_values(config, {"data.history": str(folder.history_path.absolute())})

    def record(self, config: RunConfig) -> None:
        """Call it once the run's workers can start."""
        step = self.folder.last_step()
        if self.accept == "new_scores" and not config.command:
            step = _score_afresh(config, self.folder)
        if said := self.inputs.record(self.accept, f"After step {step}"):
            self.folder.append_incident(plain_note("inputs_changed", step, said.rstrip(".")))


def changed_prompts(config: RunConfig, run: RunFolder, record: Path | None = None) -> list[str]:
    """An earlier release may have kept no fingerprints, or made other prompts of the same files."""
    if config.command or not config.data.train:
        return []
    written = [setting.spelling for setting in leaves(read_yaml(run.config_path), "", "")]
    if Folder(record or run.path).read_inputs() and not written_by_release(written):
        return []
    from trainer.inputs.setup import prepare

    then = [sample.prompt for each in run.read_samples()[:1] for sample in each.samples]
    val, saved = prepare(config).val, run.checkpoints.read()
    same = then == [prompt.plain for prompt in val[: len(then)]]
    if same and (saved is None or len(saved.initial.rewards) == len(val)):
        return []
    return ["data: the validation prompts are not the ones that it began with"]


def _score_afresh(config: RunConfig, folder: RunFolder) -> int:
    """Keep the trainer's state, but measure the start again, and let the watchdog start anew."""
    from autotune.run.loop import TrainingLoop
    from trainer.build import build_learner

    saved = folder.checkpoints.read()
    if saved is None:
        return 0
    with (
        tempfile.TemporaryDirectory(prefix=".rescoring-", dir=folder.path) as scratch,
        closing(build_learner(config)) as learner,
    ):
        draft = RunFolder(Path(scratch))
        loop = TrainingLoop(learner, config, draft)
        learner.load(folder.checkpoints.trainer_path(saved))
        loop.take_over(saved.step)
        draft.checkpoints.copy_to(folder.checkpoints)
    return saved.step
