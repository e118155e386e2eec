"""Whether a folder's study can go on under today's plan, and what must be mended first."""

import json
from contextlib import suppress

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from autotune.config.keys import fields, flatten, marked
from autotune.config.loading import differences, load_run_config
from autotune.config.presets import PRESETS
from autotune.config.search_settings import SearchSettings
from autotune.search import axes
from autotune.search.plan import Plan
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import UNREADABLE, StudyFolder
from autotune.store.study_records import TrialRecord
from trainer.errors import InputError
from trainer.section import Is
from trainer.tasks.defaults import TASKS

_FIXED_SETTINGS = ("objective", "kl_budget", "pareto", "baselines")


def reopen(folder: StudyFolder, plan: Plan) -> None:
    refuse_changes(folder, plan)
    if not folder.exists():
        return
    for trial in folder.forgiving().read_trials():
        if trial.reason == UNREADABLE:
            folder.write_trial(_recovered(folder, plan, trial.number))
    if not folder.has_work():
        # The user has mended whatever kept every trial from starting.
        failed = [trial.state == "failed" for trial in folder.read_trials()]
        if _changes(folder, plan) or all(failed):
            folder.clear()


def _changes(folder: StudyFolder, plan: Plan) -> list[str]:
    old, new = folder.read_manifest().space, identity(plan)
    # A key that a later release has added is a change only if the user has set it.
    base, known = plan.space.base, fields() | fields(SearchSettings)
    unset = {key: field.get_default(call_default_factory=True) for key, field in known.items()}
    unset |= TASKS.get(base.task or "", {}) | PRESETS.get(base.preset or "", {})
    added = {key: to_jsonable_python(unset.get(key)) for key in new.keys() - old.keys()}
    return differences(old | added, new)


def refuse_changes(folder: StudyFolder, plan: Plan) -> None:
    """Refuse a folder that holds other work. One in which no step was ever taken holds none."""
    if RunFolder(folder.path).exists():
        raise InputError(f"{folder.path} holds a single run; give the sweep a folder of its own")
    if folder.exists() and (changed := _changes(folder, plan)) and folder.has_work():
        raise InputError(
            f"{folder.path} holds a study of another space. Resume it with its own, or choose "
            "another --study (`start_from` lets the new one learn from it).\n  "
            + "\n  ".join(changed)
        )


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
    params, changes = {key: axes.from_unit(p, 0.5) for key, p in ranges.items()}, []
    with suppress(InputError):
        config = load_run_config(folder.run(number).config_path)
        params = {key: value for key, value in flatten(config).items() if key in ranges}
        changes = list(config.changes[len(plan.space.base.changes) :])
    baseline = next(iter(list(plan.baselines)[number:]), None)
    return TrialRecord(
        number=number, state="running", params=params, baseline=baseline, changes=changes
    )
