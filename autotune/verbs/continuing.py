"""`train --from`: a new run that goes on from another's checkpoint or model.

It keeps the other's reference, and its count of steps.
"""

import logging
import time
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.config.changes import parse_changes
from autotune.config.fingerprints import InputChanges
from autotune.config.keys import marked
from autotune.config.layers import Layer, file_layer
from autotune.config.loading import (
    ConfigSource,
    Overrides,
    differences,
    dump_config,
    flatten,
    load_run_config,
    overridden,
    resolve,
    with_values,
)
from autotune.config.presets import PRESETS
from autotune.config.run_config import RunConfig
from autotune.pilot import lr_schedule
from autotune.pilot.actions import CONFIG_KEYS, as_value, config_key, plain_note
from autotune.report.advice import winner
from autotune.run.loop import TrainingLoop
from autotune.run.steering import Requests, in_force
from autotune.store import files
from autotune.store.checkpoints import Checkpoint
from autotune.store.lock import is_locked
from autotune.store.ownership import verified
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Source, Steering, Value
from autotune.store.study_folder import StudyFolder, open_folder
from trainer.algorithms.registry import algorithm_named
from trainer.build import build_learner
from trainer.data.history import History
from trainer.errors import InputError
from trainer.interface import Learner
from trainer.section import Is
from trainer.step.settings import initial_knobs

logger = logging.getLogger(__name__)

RULE = "continued"
_ADAPTERS = ("model.adapter", "model.lora_", "model.target_", "model.quantization")
_TASK = ("task", "data.", "reward.", "rollout.", "eval.")
_KEEPS = "--from keeps the reference model, so this cannot change"
_SIZES = ("data.batch_size", "rollout.n:", "eval.every_steps")


@dataclass(frozen=True)
class Wishes:
    """What the command gave beside `--from`."""

    source: ConfigSource | None
    overrides: Overrides
    preset: str | None

    @cached_property
    def keys(self) -> set[str]:
        """Those that were set outright, and so win over all that an earlier run has come to."""
        layer = overridden({}, self.overrides, self.preset)
        preset = PRESETS.get(str(layer["preset"].value), {}) if "preset" in layer else {}
        return {key for key in (*layer, *preset) if not marked(key, Is.FREE_ON_RESUME)}

    def config(self, inherited: Layer) -> RunConfig:
        """The config file, or else the inherited settings; then the overrides."""
        if self.source:
            config = load_run_config(self.source, self.overrides, self.preset)
        else:
            config = resolve(overridden(inherited, self.overrides, self.preset))
        if "changes" in self.keys:
            return config
        kept = [text for text in config.changes if parse_changes([text])[0].key not in self.keys]
        return with_values(config, {"changes": kept})


def going_on(path: Path, wishes: Wishes, out: Path | None) -> "tuple[RunConfig, Origin | None]":
    """Once the run in `out` has taken over, it resumes by itself, wherever its origin has gone."""
    if out and _has_taken_over(RunFolder(out), path, wishes):
        return wishes.config(file_layer(RunFolder(out).config_path)), None
    origin = Origin.at(path, wishes)
    config = wishes.config(origin.settings)
    if origin.checkpoint and origin.lacks_critic(config):
        if not origin.folder.model_path.is_dir():
            raise InputError(
                f"a new critic needs a model to start beside, and {path} has not ended"
            )
        origin = Origin.at(path, wishes, model_only=True)
        config = wishes.config(origin.settings)
    origin.check_settings(config)
    return config, origin


def _has_taken_over(folder: RunFolder, path: Path, wishes: Wishes) -> bool:
    """Refuses a folder that another run, or another command, has started."""
    source = folder.read_origin()
    if source is None and not any(one.rule == RULE for one in folder.read_incidents()):
        if folder.last_step():
            raise InputError(f"{folder.path} holds a run that did not start --from another")
        return False
    result = folder.read_result()
    begun = bool((result and result.status != "failed") or folder.checkpoints.read())
    if source is None:
        return begun
    resume = f"choose another folder, or resume with {folder.config_path} in place of --from"
    gone = str(path) == source.path and not path.exists()
    if not gone and _identity(_run_at(path), source.step) != source.identity:
        raise InputError(
            f"{folder.path} went on from {source.path}, and the run that is now at {path} is not "
            f"that one; {resume}"
        )
    if begun and not wishes.source and (dropped := sorted({*source.keys} - wishes.keys)):
        raise InputError(f"{folder.path} was also given `{dropped[0]}`; give it again, {resume}")
    return begun


def _identity(run: RunFolder, step: int) -> str:
    """Stays the same when a run is moved or resumed. No two take exactly as long for a step."""
    figures = [(s.step_seconds, s.score) for s in run.read_metrics() if s.step == step]
    return repr([*figures, *(one.step for one in run.read_incidents() if one.rule == RULE)])


@dataclass(frozen=True)
class Origin:
    path: Path
    wishes: Wishes
    folder: RunFolder
    step: int
    checkpoint: Checkpoint | None
    """`None` where only the model is taken."""

    @classmethod
    def at(cls, path: Path, wishes: Wishes, *, model_only: bool = False) -> "Origin":
        folder = _run_at(path)
        if is_locked(folder.path):
            raise InputError(f"{folder.path} is still running; end it first, with `autotune stop`")
        result = folder.read_result()
        if not (model_only or path == folder.model_path) and (saved := folder.checkpoints.read()):
            return cls(path, wishes, folder, saved.step, saved)
        if result is None or not folder.model_path.is_dir():
            raise InputError(f"{folder.path} has kept neither a checkpoint nor a model")
        return cls(path, wishes, folder, result.steps, None)

    @cached_property
    def settings(self) -> Layer:
        """Without a checkpoint to hold the knobs, it has the values that they ended with."""
        layer, result = file_layer(self.folder.config_path), self.folder.read_result()
        moved = {} if self.checkpoint else in_force(resolve(layer), self.folder, result)
        # A schedule stands for `actor.lr: auto`, which goes on as it is.
        found = lr_schedule.KEYS if "actor.lr_schedule" in moved else ()
        return overridden(layer, {key: moved[key] for key in moved if key not in found}, None)

    @cached_property
    def _old(self) -> RunConfig:
        return resolve(self.settings)

    @property
    def _saved(self) -> Path:
        folder, saved = self.folder, self.checkpoint
        return folder.checkpoints.trainer_path(saved) if saved else folder.model_path

    def lacks_critic(self, config: RunConfig) -> bool:
        had, wants = (algorithm_named(one.algorithm).needs_critic for one in (self._old, config))
        return wants and not (had and not self._changes(config, "critic.path", "critic.shared"))

    def check_settings(self, config: RunConfig) -> None:
        if self._old.command or config.command:
            raise InputError(
                "--from needs our own trainer; give another trainer its own checkpoint"
            )
        if fixed := self._changes(config, *_ADAPTERS):
            raise InputError(f"{_KEEPS}: {fixed[0]}")
        if config.epochs is None:
            self._check_length(config.steps)

    def check(self, config: RunConfig, out: Path | None) -> None:
        """What takes the models themselves, before anything is written."""
        if out is None or out.resolve() == self.folder.path.resolve():
            raise InputError("--from needs a folder for the new run: give it with --out")
        from trainer.export import check_base, load_checked
        from trainer.inputs.setup import model_folder

        files_changed = InputChanges.since(self.folder.path, [config], []).lines
        fixed = [line for line in files_changed if line.startswith("model.adapter")]
        if not check_base(verified(self._saved), model_folder(config)):
            fixed += self._changes(config, "model.path", "model.revision")
        if fixed:
            raise InputError(f"{_KEEPS}: {fixed[0]}")
        if not self.checkpoint:
            load_checked(self._saved, model_folder(config))

    def history(self, config: RunConfig) -> History:
        """A run that kept no record of its prompts is taken to have trained on all of its data."""
        from trainer.inputs.setup import prepare

        if History.files(self._saved):
            return History.read(self._saved, *map(Path, filter(None, [config.data.history])))
        try:
            setup = prepare(self._old)
        except InputError as error:
            logger.warning("Held-out prompts may be ones that %s trained on: %s", self.path, error)
            return History()
        return setup.history.adding(trained=setup.train_marks)

    def start(self, config: RunConfig, folder: RunFolder) -> None:
        """Give `folder` a checkpoint to resume from, and a note of what was kept."""
        source, saved, keys = self.folder, self.checkpoint, sorted(self.wishes.keys)
        identity = _identity(source, self.step)
        record = Source(path=str(self.path), step=self.step, identity=identity, keys=keys)
        files.write_record(folder.origin_path, record)
        folder.write_config(dump_config(config, folder.path))
        # The checkpoint brings its own knobs.
        knobs = self._changed_knobs(config) if saved else {}
        folder.write_steering([Steering(at=time.time(), knobs=knobs)] if knobs else [])
        said = f"went on from step {self.step} of {source.path}, "
        with closing(build_learner(config)) as learner:
            self._check_length(learner.total_steps)
            if saved and self._history_holds(saved, config, learner):
                said += "with its optimizer's state and its watchdog's memory"
                if self._auto_was_replaced(config):
                    said += "; the learning rate stays as it was set, in place of `auto`"
                folder.cut_back(-1)
                self._copy_records(folder, record.model_copy(update={"seconds": saved.seconds}))
                folder.append_incident(plain_note(RULE, self.step, said))
                source.checkpoints.copy_to(folder.checkpoints)
                return
            loop = TrainingLoop(learner, config, folder)
            if saved:
                learner.load(source.checkpoints.trainer_path(saved))
                said += "with its optimizer's state; its watchdog and its curves start afresh"
            else:
                learner.load_model(source.model_path, self.step)
                said += "from its model alone: the optimizer, any critic and the data start afresh"
            folder.append_incident(plain_note(RULE, self.step, said))
            loop.take_over(self.step)

    def _history_holds(
        self, saved: Checkpoint, config: RunConfig, learner: Learner[Any, Any]
    ) -> bool:
        if self._changes(config, *_TASK) != self._changes(config, *_SIZES):
            return False
        if "actor.lr" in self.wishes.keys and self._auto_was_replaced(config):
            return False
        if config.watchdog.mode in ("auto", "table") and not saved.snapshots:
            return False
        # An edited reward or data file shows in no setting, but does in the scores.
        return repr(learner.evaluate("val").rewards) == repr(saved.initial.rewards)

    def _changed_knobs(self, config: RunConfig) -> dict[str, Value]:
        before, after = (asdict(initial_knobs(one)) for one in (self._old, config))
        told = {k for k, key in CONFIG_KEYS.items() if config_key(config, key) in self.wishes.keys}
        told |= {"lr"} if self._old.actor.lr == "auto" else set()
        changed = {k: as_value(v) for k, v in after.items() if v != before[k] or k in told}
        idle = {"lr": config.actor.lr == "auto", "critic_lr": after["critic_lr"] is None}
        return {name: value for name, value in changed.items() if not idle.get(name)}

    def _auto_was_replaced(self, config: RunConfig) -> bool:
        planned = any(
            c.key == "actor.lr" and c.step < self.step for c in parse_changes(self._old.changes)
        )
        return config.actor.lr == "auto" and (planned or "lr" in Requests(self.folder).values)

    def _changes(self, config: RunConfig, *starts: str) -> list[str]:
        lines = differences(flatten(self._old), flatten(config))
        return [line for line in lines if line.startswith(starts)]

    def _check_length(self, steps: int) -> None:
        if steps <= self.step:
            raise InputError(
                f"{self.folder.path} has taken {self.step} steps, and `steps` counts them too: "
                f"for {steps} more, give steps={self.step + steps}"
            )

    def _copy_records(self, folder: RunFolder, record: Source) -> None:
        """All but those of its ending, and those that only a sweep reads."""
        source = self.folder
        incidents = source.read_incidents()
        kept = [one for one in incidents if one.action != "stop" and one.rule != "returned_model"]
        files.write_record(folder.origin_path, record.model_copy(update={"incidents": len(kept)}))
        files.write_lines(folder.metrics_path, files.read_lines(source.metrics_path))
        for incident in kept:
            folder.append_incident(incident)
        for samples in source.read_samples():
            if samples.moment != "end":
                folder.append_samples(samples)
        folder.write_rollouts(source.read_rollouts())
        met = [one for one in source.read_steering() if one not in Requests(source).pending()]
        folder.write_steering([*met, *folder.read_steering()])


def _run_at(path: Path) -> RunFolder:
    """From a run, its `checkpoint` or `model`, or a study."""
    inside = path.name in ("checkpoint", "model") and RunFolder(path.parent).exists()
    folder = open_folder(path.parent if inside else path)
    if isinstance(folder, StudyFolder):
        return folder.run(winner(folder, "go on from").number)
    return folder
