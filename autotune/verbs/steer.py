"""`autotune set` and `autotune stop`, which leave a request in the folder of a run or a study."""

import time
from collections.abc import Sequence
from pathlib import Path

from autotune.config.layers import mapping_layer, parse_overrides
from autotune.config.loading import load_run_config
from autotune.config.run_config import RunConfig
from autotune.outside.command.run import restart_keys
from autotune.pilot.actions import CONFIG_KEYS, as_value, config_key
from autotune.run.steering import Requests
from autotune.store.lock import is_locked
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import Steering
from autotune.store.study_folder import StudyFolder, open_folder
from trainer.errors import InputError
from trainer.step.settings import initial_knobs

_WAIT_S = 5.0


def set_knobs(path: Path, trial: int | None, overrides: Sequence[str]) -> str:
    run = _unfinished(path, trial)
    old = load_run_config(run.config_path)
    able, asked = _changeable(old), mapping_layer(parse_overrides(overrides))
    for key, setting in asked.items():
        if key not in able:
            others = (
                ", ".join(able) or "none, without an `outside.resume_command` that is given them"
            )
            raise setting.error(f"cannot change while this run goes on; these can: {others}")
        if setting.value == "auto":
            raise setting.error("needs a number here; `auto` can only be chosen when a run starts")
    new = initial_knobs(load_run_config(run.config_path, overrides))
    knobs = {able[key]: as_value(getattr(new, able[key])) for key in asked}
    when = "once the trainer has next saved" if old.command else "with its next step"
    return _ask(run, Steering(at=time.time(), knobs=knobs), f"The change takes effect {when}")


def stop(path: Path, trial: int | None) -> str:
    if trial is None and isinstance(folder := open_folder(path), StudyFolder):
        return _stop_sweep(folder)
    request = Steering(at=time.time(), stop=True)
    return _ask(_unfinished(path, trial), request, "The run stops after its current step")


def _stop_sweep(study: StudyFolder) -> str:
    if not is_locked(study.path):
        raise InputError(f"no sweep is running in {study.path}")
    study.ask_to_stop()
    return (
        "Each trial finishes its step and saves a checkpoint, and then the sweep ends. "
        "Its own command resumes it."
    )


def _changeable(config: RunConfig) -> dict[str, str]:
    """The keys, each with its knob."""
    if config.command:
        return {key: knob for knob, key in restart_keys(config).items()}
    fixed = {"algorithm"} | ({"critic_lr"} if initial_knobs(config).critic_lr is None else set())
    return {config_key(config, key): knob for knob, key in CONFIG_KEYS.items() if knob not in fixed}


def _unfinished(path: Path, trial: int | None) -> RunFolder:
    folder = open_folder(path)
    if isinstance(folder, RunFolder):
        if trial is not None:
            raise InputError(f"{path} is a run, and --trial needs a study")
        run = folder
    elif trial is None or not (run := folder.run(trial)).exists():
        running = [str(one.number) for one in folder.read_trials() if one.state == "running"]
        raise InputError(
            f"name a trial of {path} with --trial; running: {', '.join(running) or 'none'}"
        )
    if (result := run.read_result()) and result.status != "failed":
        raise InputError(f"{run.path} has ended; `autotune train --from` goes on from it")
    return run


def _ask(run: RunFolder, request: Steering, promise: str) -> str:
    """The run's own answer, if it comes soon."""
    run.append_steering(request)
    if not is_locked(run.path):
        return f"{run.path} is not running now. The request waits until it is resumed."
    deadline = time.monotonic() + _WAIT_S
    while time.monotonic() < deadline:
        if answer := Requests(run).answer_to(request):
            return f"Step {answer.step}: {answer.message}"
        time.sleep(0.1)
    return f"{promise}; `autotune status` then shows it."
