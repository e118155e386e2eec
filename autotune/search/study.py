"""A study that is being written: its trials' records, its journal and its `best.yaml`."""

import json
import shutil
from collections.abc import Sequence

from pydantic import JsonValue

from autotune.config.keys import marked
from autotune.config.loading import differences, dump_config
from autotune.drivers.command import discard_checkpoints
from autotune.search import axes
from autotune.search.journal import Journal
from autotune.search.plan import Plan
from autotune.search.proposals import Params
from autotune.store.ranking import best_trial, pareto_front, ranked
from autotune.store.run_folder import RunFolder
from autotune.store.run_records import RunResult, versions
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Manifest, TrialRecord
from trainer.errors import InputError
from trainer.section import Is

_FIXED_SETTINGS = ("kl_budget", "pareto", "baselines")


class Study:
    """A trial's `trial.json` is the truth. The journal follows it, and is mended from it."""

    def __init__(self, folder: StudyFolder, plan: Plan, command: Sequence[str] = ()) -> None:
        self.folder, self.plan = folder, plan
        refuse_changes(folder, plan)
        if folder.exists() and not folder.has_work():
            # The user has mended whatever kept every trial from starting.
            failed = [trial.state == "failed" for trial in folder.read_trials()]
            if _changes(folder, plan) or all(failed):
                folder.clear()
        self.trials = folder.read_trials()
        self._manifest = self._new_manifest(command)
        folder.write_manifest(self._manifest)
        self._journal = Journal(folder, plan.space, self._manifest.name)
        self._journal.open(self.trials)
        for trial in self.running:
            if folder.run(trial.number).final_result():
                self.settle(trial.number)
        self.write_best()

    @property
    def running(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.state == "running"]

    def begin(self, params: Params, baseline: str | None) -> TrialRecord:
        self.folder.drop_confirmation()
        trial = TrialRecord(
            number=len(self.trials), state="running", params=params, baseline=baseline
        )
        self.folder.write_trial(trial)
        self.trials.append(trial)
        self._journal.record(trial)
        return trial

    def update(self, trial: TrialRecord) -> None:
        self.folder.write_trial(trial)
        old, self.trials[trial.number] = self.trials[trial.number], trial
        if trial.params != old.params:
            self._journal.open(self.trials)

    def settle(self, number: int) -> TrialRecord:
        """Turn the result that a trial's run has written into its final record."""
        run = self.folder.run(number)
        result = run.read_result() or RunResult(status="failed", reason="it left no result")
        trial = self.trials[number].ended(result, self.plan.settings.kl_budget)
        run.checkpoints.remove()
        self.update(trial)
        self._journal.record(trial)
        self.write_best()
        self._drop_models()
        return trial

    def write_best(self) -> None:
        best = best_trial(self.trials, self.folder.read_confirmation())
        text = dump_config(self.plan.config_of(best), self.folder.path) if best else None
        self.folder.write_best(text)

    def expect(self, trials: int) -> None:
        """Record how many trials the study now looks like having."""
        if trials != self._manifest.trials:
            self._manifest = self._manifest.model_copy(update={"trials": trials})
            self.folder.write_manifest(self._manifest)

    def _drop_models(self) -> None:
        """Keep the best models, and any that a confirmation or the Pareto front could name."""
        settings = self.plan.settings
        sampled = [t for t in self.trials if t.state == "complete" and not t.baseline]
        order = ranked(sampled) + [trial for trial in sampled if not trial.feasible]
        front = pareto_front(self.trials) if settings.pareto else []
        for trial in order[max(settings.keep_models, settings.confirmation.top) :]:
            if trial not in front:
                run = self.folder.run(trial.number)
                discard_checkpoints(run)
                shutil.rmtree(run.model_path, ignore_errors=True)

    def _new_manifest(self, command: Sequence[str]) -> Manifest:
        plan, folder = self.plan, self.folder
        return Manifest(
            name=folder.read_manifest().name if folder.exists() else folder.path.resolve().name,
            trials=max(plan.trials, len(self.trials)),
            parameters={key: axes.as_range(p) for key, p in plan.space.parameters.items()},
            kl_budget=plan.settings.kl_budget,
            pareto=plan.settings.pareto,
            budget=plan.budget.amount if plan.budget else None,
            budget_unit=plan.budget.unit if plan.budget else None,
            reruns=plan.reruns,
            command=list(command),
            versions=versions("ray", "optuna"),
            space=_identity(plan),
        )


def _changes(folder: StudyFolder, plan: Plan) -> list[str]:
    old, new = folder.read_manifest().space, _identity(plan)
    # A key that a later release has added is no change of the user's.
    new = {key: value for key, value in new.items() if key in old or key.startswith("parameters.")}
    return differences(old, new)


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


def _identity(plan: Plan) -> dict[str, JsonValue]:
    settings = plan.settings.model_dump(mode="json")
    described = plan.space.describe() | {key: settings[key] for key in _FIXED_SETTINGS}
    described["baselines"] = list(plan.baselines)
    described["population"] = settings["population"] if plan.has_population else None
    fixed = {key: value for key, value in described.items() if not marked(key, Is.FREE_ON_RESUME)}
    return dict(json.loads(json.dumps(fixed)))
