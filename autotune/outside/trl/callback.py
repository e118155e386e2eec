"""The autopilot as a callback for TRL's `GRPOTrainer`."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from autotune.config.loading import dump_config, load_run_config, with_values
from autotune.config.run_config import RunConfig
from autotune.outside.logged import LoggedState
from autotune.outside.trl.loop import TrlLoop
from autotune.store import files
from autotune.store.ownership import owned
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult
from trainer.errors import InputError

_SETTINGS = ("watchdog", "notify", "preset", "outside.score")
_INTERNALS = ("beta", "_buffered_inputs", "_step", "_get_per_token_logps_and_entropies")
_STATE_FILE, _RECORDS = "autotune.json", "autotune"
"""Inside TRL's checkpoint, so that they are resumed, moved and deleted with it."""


class AutopilotCallback(TrainerCallback):
    """Watches a run, resizes its steps, changes `beta` and the learning rate, rolls back and stops.

        trainer.add_callback(AutopilotCallback(trainer))

    `settings` takes the `watchdog.*` and `notify.*` keys of a run config, `preset`, and
    `"actor.lr": "auto"`, which replaces the trainer's `learning_rate`. The run folder is `out`, or
    `autotune/` in TRL's `output_dir`. After `train()` the trainer holds the returned model,
    and `result` describes it.
    """

    def __init__(
        self,
        trainer: Any,
        settings: Mapping[str, object] | None = None,
        *,
        out: str | Path | None = None,
    ) -> None:
        if missing := [name for name in _INTERNALS if not hasattr(trainer, name)]:
            raise InputError(
                f"AutopilotCallback needs TRL's GRPOTrainer; {type(trainer).__name__} has no "
                f"`{missing[0]}`"
            )
        settings = dict(settings or {})
        own = {key for key in settings if key.startswith(_SETTINGS)}
        own |= {"actor.lr"} if settings.get("actor.lr") == "auto" else set()
        if other := next((key for key in settings if key not in own), None):
            raise InputError(
                f"`{other}` is not a setting of the callback, which takes `watchdog.*`, "
                "`notify.*`, `preset` and `actor.lr: auto`; the rest come from the trainer"
            )
        self.result: RunResult | None = None
        self._trainer = trainer
        self._config = load_run_config(None, {"actor.lr": trainer.args.learning_rate} | settings)
        self._folder = RunFolder(Path(out or Path(trainer.args.output_dir, "autotune")))
        self._loop: TrlLoop | None = None
        self._held = ExitStack()
        self._resumed_from: str | None = None
        # Nothing tells a callback which checkpoint `train()` was given.
        load = trainer._load_optimizer_and_scheduler

        def load_and_remember(checkpoint: str | None) -> None:
            self._resumed_from = checkpoint
            load(checkpoint)

        trainer._load_optimizer_and_scheduler = load_and_remember

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self.close()
        folder, config = self._folder, self._described(args, state)
        if state.is_world_process_zero:
            self._held.enter_context(owned(folder))
        else:
            # Every process comes to the same decisions, and only the first one's record is kept.
            folder = RunFolder(Path(self._held.enter_context(tempfile.TemporaryDirectory())))
            config = with_values(config, {"notify.command": None, "notify.webhook": None})
        finished = folder.read_result() is not None
        folder.write_config(dump_config(config, folder.path))
        checkpoint, self._resumed_from = self._resumed_from, None
        saved = _resume(Path(checkpoint), folder) if checkpoint else None
        if saved is None or finished:
            # They were meant for an earlier call of `train()`.
            folder.write_steering(one for one in folder.read_steering() if saved and not one.stop)
        self._loop = TrlLoop(self._trainer, config, folder, saved)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._loop:
            self._loop.before_update()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._loop:
            self._loop.after_update()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        control.should_log = True  # TRL averages between logs, which would hide an onset

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        if self._loop:
            self._loop.logged(given.get("logs") or {})
            if self._loop.supervisor.state.reason:
                control.should_training_stop = True

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._loop and args.should_save:
            checkpoint = Path(args.output_dir or "", f"checkpoint-{state.global_step}")
            files.write_record(checkpoint / _STATE_FILE, self._loop.log.state())
            self._folder.copy_records(RunFolder(checkpoint / _RECORDS))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        loop, self._loop = self._loop, None
        with self._held:
            self.result = loop.finish() if loop else None

    def close(self) -> None:
        """Let go of the run folder, after a `train()` that ended in an exception."""
        self._loop = None
        self._held.close()

    def _described(self, args: Any, state: TrainerState) -> RunConfig:
        """The trainer's main settings in our keys, for the folder's readers."""
        prompts = args.generation_batch_size // args.num_generations
        values = {
            "algorithm": "grpo",
            "seed": args.seed,
            "steps": state.max_steps,
            "tracking": [],
            "model.path": self._trainer.model.config.name_or_path or None,
            "data.batch_size": prompts,
            "rollout.n": args.num_generations,
            "rollout.max_response_tokens": args.max_completion_length,
            "rollout.temperature": args.temperature,
            "actor.lr": "auto" if self._config.actor.lr == "auto" else args.learning_rate,
            "actor.epochs": args.num_iterations,
            "kl.placement": "loss",
            "kl.controller": "fixed",
            "kl.coef": args.beta,
        }
        return with_values(self._config, {key: v for key, v in values.items() if v is not None})


def _resume(checkpoint: Path, folder: RunFolder) -> LoggedState | None:
    """Give `folder` the records that led to `checkpoint`, wherever they were made."""
    # Release 0.1.0 put no copy in a checkpoint, and kept the run folder beside it.
    sources = (RunFolder(checkpoint / _RECORDS), folder, RunFolder(checkpoint.parent / _RECORDS))
    if source := next((one for one in sources if one.metrics_path.exists()), None):
        source.copy_records(folder)
    return files.read_record(checkpoint / _STATE_FILE, LoggedState)
