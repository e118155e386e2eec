"""`train --from`: a new run that goes on from another's checkpoint or model.

It keeps the other's reference, and its count of steps.
"""

import time
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from autotune.config.changes import final_values, parse_changes
from autotune.config.layers import file_layer
from autotune.config.loading import (
    ConfigSource,
    Overrides,
    differences,
    dump_config,
    flatten,
    load_run_config,
    overridden,
    resolve,
)
from autotune.config.run_config import RunConfig
from autotune.drivers.native.loop import TrainingLoop
from autotune.pilot import lr_schedule
from autotune.pilot.actions import as_value, plain_note
from autotune.store import ranking
from autotune.store.checkpoints import Checkpoint
from autotune.store.lock import is_locked
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Steering, Value
from autotune.store.study_folder import StudyFolder, open_folder
from trainer.build import build_learner
from trainer.errors import InputError
from trainer.interface import Learner
from trainer.step.settings import initial_knobs

RULE = "continued"
_REFERENCE = ("model.path", "model.revision", "model.adapter", "model.lora_", "model.target_")
_TASK = ("task", "data.", "reward.", "rollout.", "eval.")
_SIZES = ("data.batch_size", "rollout.n:", "eval.every_steps")


@dataclass(frozen=True)
class Origin:
    folder: RunFolder
    step: int
    checkpoint: Checkpoint | None
    """`None` where only the model was kept."""
    settled: dict[str, Value]

    @classmethod
    def at(cls, path: Path) -> "Origin":
        """From a run, its `checkpoint` or `model`, or a study."""
        inside = path.name in ("checkpoint", "model") and RunFolder(path.parent).exists()
        folder = open_folder(path.parent if inside else path)
        if isinstance(folder, StudyFolder):
            folder = _winner(folder)
        if is_locked(folder.path):
            raise InputError(f"{folder.path} is still running; end it first, with `autotune stop`")
        result = folder.read_result()
        checkpoint = None if inside and path.name == "model" else folder.checkpoints.read()
        if checkpoint:
            return cls(folder, checkpoint.step, checkpoint, {})
        if result is None or not folder.model_path.is_dir():
            raise InputError(f"{folder.path} has kept neither a checkpoint nor a model")
        # A schedule stands for `actor.lr: auto`, which goes on as it is.
        found = lr_schedule.KEYS if "actor.lr_schedule" in result.settled else ()
        settled = {key: value for key, value in result.settled.items() if key not in found}
        return cls(folder, result.steps, None, settled)

    def check_target(self, out: Path | None) -> None:
        if out is None or out.resolve() == self.folder.path.resolve():
            raise InputError("--from needs a folder for the new run: give it with --out")
        folder = RunFolder(out)
        if folder.last_step() and not any(one.rule == RULE for one in folder.read_incidents()):
            raise InputError(f"{out} holds a run that did not start --from another")

    def config(
        self, path: ConfigSource | None, overrides: Overrides, preset: str | None
    ) -> RunConfig:
        """The file at `path`, or else the origin's own settings; then the overrides."""
        if preset and not path:
            raise InputError("a preset lies below a run's own settings; with --from, name the keys")
        old = self._own_config()
        new = load_run_config(path, overrides, preset) if path else self._own_config(overrides)
        if old.command or new.command:
            raise InputError(
                "--from needs our own trainer; give another trainer its own checkpoint"
            )
        if fixed := [line for line in self._changes(new) if line.startswith(_REFERENCE)]:
            raise InputError(f"--from keeps the reference model, so this cannot change: {fixed[0]}")
        if new.epochs is None:
            self._check_length(new.steps)
        return new

    def start(self, config: RunConfig, folder: RunFolder) -> str:
        """Give `folder` a checkpoint to resume from, and say what was kept."""
        source, saved = self.folder, self.checkpoint
        folder.write_config(dump_config(config, folder.path))
        before, after = (asdict(initial_knobs(one)) for one in (self._own_config(), config))
        changed = {name: as_value(value) for name, value in after.items() if value != before[name]}
        if config.actor.lr == "auto":
            changed.pop("lr", None)
        elif self._own_config().actor.lr == "auto":
            changed["lr"] = config.actor.lr
        if saved and changed:  # The checkpoint brings its own knobs.
            folder.write_steering([Steering(at=time.time(), knobs=changed)])
        said = f"went on from step {self.step} of {source.path}, "
        with closing(build_learner(config)) as learner:
            self._check_length(learner.total_steps)
            if saved and self._history_holds(saved, config, learner):
                said += "with its optimizer's state and its watchdog's memory"
                if config.actor.lr == "auto" and saved.pilot.get("tuner", {}).get("replaced"):
                    said += "; the learning rate stays as it was set, in place of `auto`"
                folder.cut_back(-1)
                self._copy_records(folder)
                folder.append_incident(plain_note(RULE, self.step, said))
                source.checkpoints.copy_to(folder.checkpoints)
                return said
            loop = TrainingLoop(learner, config, folder)
            if saved:
                learner.load(source.checkpoints.trainer_path(saved))
                loop.supervisor.pilot.take_warm_optimizer()
                said += "with its optimizer's state; its watchdog and its curves start afresh"
            else:
                learner.load_model(source.model_path, self.step)
                said += "from its model alone: the optimizer, any critic and the data start afresh"
            folder.append_incident(plain_note(RULE, self.step, said))
            loop.take_over(self.step)
        return said

    def _history_holds(
        self, saved: Checkpoint, config: RunConfig, learner: Learner[Any, Any]
    ) -> bool:
        changes = self._changes(config)
        if any(line.startswith(_TASK) and not line.startswith(_SIZES) for line in changes):
            return False
        if config.watchdog.mode in ("auto", "table") and not saved.snapshots:
            return False
        # An edited reward or data file shows in no setting, but does in the scores.
        return repr(learner.evaluate("val").rewards) == repr(saved.initial.rewards)

    def _own_config(self, overrides: Overrides = ()) -> RunConfig:
        """Without a checkpoint to hold the knobs, it has the values that they ended with."""
        layer = file_layer(self.folder.config_path)
        if self.checkpoint is None:
            past = [str(c) for c in parse_changes(resolve(layer).changes) if c.step < self.step]
            layer = overridden(layer, final_values({}, past) | self.settled, None)
        return resolve(overridden(layer, overrides, None))

    def _changes(self, config: RunConfig) -> list[str]:
        return differences(flatten(self._own_config()), flatten(config))

    def _check_length(self, steps: int) -> None:
        if steps <= self.step:
            raise InputError(
                f"{self.folder.path} has taken {self.step} steps, and `steps` counts them too: "
                f"for {steps} more, give steps={self.step + steps}"
            )

    def _copy_records(self, folder: RunFolder) -> None:
        """All but those of its ending, and those that only a sweep reads."""
        source = self.folder
        for signals in source.read_metrics():
            folder.append_metrics(signals)
        for incident in source.read_incidents():
            if incident.action != "stop" and incident.rule != "returned_model":
                folder.append_incident(incident)
        for samples in source.read_samples():
            if samples.moment != "end":
                folder.append_samples(samples)
        folder.write_rollouts(source.read_rollouts())


def _winner(study: StudyFolder) -> RunFolder:
    trials = study.read_trials()
    if best := ranking.best_trial(trials, study.read_confirmation()):
        return study.run(best.number)
    reason = ranking.why_no_winner(study.read_manifest(), trials)
    raise InputError(f"{study.path} has no winner to go on from. {reason}")
