"""Whether a folder's study can go on under today's plan, and what must be mended first."""

import json
from contextlib import suppress

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from autotune.config.fingerprints import InputChanges
from autotune.config.keys import fields, flatten, marked
from autotune.config.loading import load_run_config
from autotune.config.presets import PRESETS
from autotune.config.search_settings import SearchSettings
from autotune.outside.command.restarts import discard_checkpoints
from autotune.run.resuming import changed_prompts
from autotune.search.plan import Plan
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import UNREADABLE, StudyFolder
from autotune.store.study_records import Generations, TrialRecord
from trainer.errors import InputError
from trainer.section import Is
from trainer.tasks.defaults import TASKS

_FIXED_SETTINGS = ("objective", "kl_budget", "pareto", "baselines")


def reopen(folder: StudyFolder, plan: Plan) -> InputChanges:
    """Make the folder ready for `plan`. Returns the inputs that its trials must keep to."""
    inputs = refuse_changes(folder, plan)
    accept = plan.space.base.accept_changes if folder.has_work() else None
    for trial in folder.forgiving().read_trials():
        if trial.reason == UNREADABLE:
            folder.write_trial(_recovered(folder, plan, trial.number))
    trials = folder.read_trials()
    if folder.exists():
        old = folder.read_manifest()
        ranged = old.parameters != plan.space.parameters
        if not folder.has_work():
            # The user has mended whatever kept every trial from starting.
            failed = all(trial.state == "failed" for trial in trials)
            if failed or ranged or _changes(folder, plan, inputs):
                folder.clear()
        elif ranged:
            folder.journal_path.unlink(missing_ok=True)  # Optuna cannot change a distribution
    if inputs.lines and accept == "new_scores":
        _set_scores_aside(folder, trials)
    inputs.record(accept, f"Before trial {len(trials)}")
    return InputChanges.since(folder.path, plan.configs, ())


def refuse_changes(folder: StudyFolder, plan: Plan) -> InputChanges:
    """Refuse a folder that holds other work. One in which no step was ever taken holds none."""
    if RunFolder(folder.path).exists():
        raise InputError(f"{folder.path} holds a single run; give the sweep a folder of its own")
    runs = [folder.forgiving().run(trial.number) for trial in folder.forgiving().read_trials()]
    # One trial's config stands for the study only where they all read the same files.
    used = [] if plan.sweeps_inputs else [run for run in runs if run.exists()][-1:]
    inputs = InputChanges.since(folder.path, plan.configs, [run.config_path for run in used])
    if not folder.exists() or not folder.has_work():
        return inputs
    if changed := _changes(folder, plan, inputs):
        raise InputError(
            f"{folder.path} holds a study of another space. Resume it with its own, or choose "
            "another --study (`start_from` lets the new one learn from it).\n  "
            + "\n  ".join(changed)
        )
    for run in used:
        inputs.unrecorded = changed_prompts(plan.space.base, run, folder.path)
    inputs.refuse(plan.space.base.accept_changes, "--study")
    return inputs


def _changes(folder: StudyFolder, plan: Plan, inputs: InputChanges) -> list[str]:
    old, new = folder.read_manifest().space, identity(plan)
    # A key that a later release has added is a change only if the user has set it.
    base, known = plan.space.base, fields() | fields(SearchSettings)
    unset = {key: field.get_default(call_default_factory=True) for key, field in known.items()}
    unset |= TASKS.get(base.task or "", {}) | PRESETS.get(base.preset or "", {})
    added = {key: to_jsonable_python(unset.get(key)) for key in new.keys() - old.keys()}
    # A range may be narrowed or widened, but not a choice of files, nor under a population.
    free = [key for key in plan.space.parameters if not marked(key, Is.PATH)]
    ranges = {f"parameters.{key}" for key in free if not plan.has_population} & old.keys()
    return inputs.settings(old | added, new | {key: old[key] for key in ranges})


def _set_scores_aside(folder: StudyFolder, trials: list[TrialRecord]) -> None:
    """Ended trials stay, unranked. Unfinished ones start again."""
    folder.drop_confirmation()
    folder.write_generations(Generations())
    folder.journal_path.unlink(missing_ok=True)
    for trial in trials:
        update: dict[str, object] = {"superseded": True, "feasible": False, "comparison": None}
        if trial.state == "running":
            discard_checkpoints(folder.run(trial.number))
            folder.run(trial.number).discard()
            update = {"generation": 0, "changes": []}
        folder.write_trial(trial.model_copy(update=update))


def identity(plan: Plan) -> dict[str, JsonValue]:
    settings = plan.settings.model_dump(mode="json")
    described = plan.space.describe() | {key: settings[key] for key in _FIXED_SETTINGS}
    described["baselines"] = list(plan.baselines)
    described["population"] = settings["population"] if plan.has_population else None
    fixed = {key: value for key, value in described.items() if not marked(key, Is.FREE_ON_RESUME)}
    return dict(json.loads(json.dumps(fixed)))


def _recovered(folder: StudyFolder, plan: Plan, number: int) -> TrialRecord:
    """The record that a trial began with, from its config. Its result then ends it again."""
    ranges = plan.space.parameters
    params, changes = {key: p.at(0.5) for key, p in ranges.items()}, []
    with suppress(InputError):
        config = load_run_config(folder.run(number).config_path)
        params = {key: value for key, value in flatten(config).items() if key in ranges}
        changes = list(config.changes[len(plan.space.base.changes) :])
    baseline = next(iter(list(plan.baselines)[number:]), None)
    return TrialRecord(
        number=number, state="running", params=params, baseline=baseline, changes=changes
    )
