"""A study that is being written: its trials' records, its journal and its `best.yaml`."""

from collections.abc import Sequence

from autotune.config.fingerprints import InputChanges, fingerprints
from autotune.config.loading import dump_config
from autotune.judge import ranking
from autotune.judge.compare import Estimate
from autotune.outside.command.restarts import discard_checkpoints
from autotune.run.steering import Requests
from autotune.search.journal import Journal
from autotune.search.plan import Plan
from autotune.search.proposals import Params, grid
from autotune.search.reopening import identity, reopen
from autotune.store.ownership import claim, remove_folder
from autotune.store.run_records import RunResult, versions
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Manifest, TrialRecord


class Study:
    """A trial's `trial.json` is the truth. The journal follows it, and is mended from it."""

    def __init__(self, folder: StudyFolder, plan: Plan, command: Sequence[str] = ()) -> None:
        self.folder, self.plan = folder, plan
        self._inputs = reopen(folder, plan)
        self.trials = folder.read_trials()
        self._planned = plan.trials + len(self.trials) - len(self.current) + self._off_grid()
        self._estimates: dict[int, Estimate] = {}
        self._manifest = self._new_manifest(command)
        folder.write_manifest(self._manifest)
        self._journal = Journal(folder, plan.space, self._manifest.name, self.trials)
        self._journal.catch_up(self.trials)
        for trial in self.running:
            if folder.run(trial.number).final_result():
                self.settle(trial.number)
        if any(trial.comparison for trial in self.trials):
            self._compare_trials()  # a kill may have come between two of the records
        self.write_best()

    @property
    def running(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.state == "running"]

    @property
    def current(self) -> list[TrialRecord]:
        """The trials whose scores still count."""
        return [trial for trial in self.trials if not trial.superseded]

    @property
    def capacity(self) -> int:
        """The most trials in all. Chosen and superseded ones come on top of those planned."""
        return self._planned + len(self.folder.read_tries())

    def waiting_tries(self) -> list[Params]:
        begun = [trial.params for trial in self.current if trial.chosen]
        return [chosen.params for chosen in self.folder.read_tries() if chosen.params not in begun]

    def check_inputs(self) -> None:
        """A file that is edited while the sweep runs would reach its later trials."""
        InputChanges(self.folder.path, self._inputs.then, fingerprints(self.plan.configs)).refuse(
            None, "--study"
        )

    def begin(self, params: Params, baseline: str | None, *, chosen: bool = False) -> TrialRecord:
        number = len(self.trials)
        claim(self.folder.run(number))
        self.folder.drop_confirmation()
        trial = TrialRecord(
            number=number, state="running", params=params, baseline=baseline, chosen=chosen
        )
        self.folder.write_trial(trial)
        self.trials.append(trial)
        return trial

    def update(self, trial: TrialRecord) -> None:
        self.folder.write_trial(trial)
        self.trials[trial.number] = trial

    def settle(self, number: int) -> TrialRecord:
        """Turn the result that a trial's run has written into its final record."""
        run = self.folder.run(number)
        result = run.read_result() or RunResult(status="failed", reason="it left no result")
        trial = self.steered(self.trials[number]).ended(result, self.plan.settings.kl_budget)
        trial = self._with_objective(trial, result)
        run.checkpoints.remove()
        self.update(trial)
        self._compare_trials()
        self._journal.catch_up(self.trials)
        self.write_best()
        self._drop_models()
        return self.trials[number]

    def steered(self, trial: TrialRecord) -> TrialRecord:
        """With what `autotune set` has changed, so that its config repeats that too."""
        requests = Requests(self.folder.forgiving().run(trial.number))
        made = requests.changes(self.plan.config_of(trial))
        return trial.model_copy(update={"changes": [*trial.changes, *made]})

    def write_best(self) -> None:
        best = ranking.best_trial(self.trials, self.folder.read_confirmation())
        text = dump_config(self.plan.config_of(best), self.folder.path) if best else None
        self.folder.write_best(text)

    def expect(self, trials: int) -> None:
        """Record how many trials the study now looks like having."""
        if trials != self._manifest.trials:
            self._manifest = self._manifest.model_copy(update={"trials": trials})
            self.folder.write_manifest(self._manifest)

    def _off_grid(self) -> int:
        """Trials from before the ranges changed take none of the grid's places."""
        if self.plan.settings.sampler != "grid" or self.plan.settings.trials:
            return 0
        points = grid(self.plan.space)
        return sum(not (t.baseline or t.chosen or t.params in points) for t in self.current)

    def _with_objective(self, trial: TrialRecord, result: RunResult) -> TrialRecord:
        objective, update = self.plan.objective, dict[str, object]()
        if trial.state != "pruned":
            update["comparison"] = None
        if objective.name != "score" and trial.state != "failed":
            if estimate := objective.returned(self.folder.run(trial.number), result):
                update["objective"] = estimate.value
            elif trial.feasible:
                update |= {"feasible": False, "reason": f"its {objective.name} was not measured"}
        return trial.model_copy(update=update)

    def _compare_trials(self) -> None:
        """Record, with each trial that can win, how it stands to the top scorer."""
        able = ranking.ranked(self.trials)
        comparisons = ranking.contest_all(
            [ranking.Contender(t.number, self._estimate(t), t.gained, t.kl) for t in able]
        )
        for trial in able:
            if (comparison := comparisons.get(trial.number)) != trial.comparison:
                self.update(trial.model_copy(update={"comparison": comparison}))

    def _estimate(self, trial: TrialRecord) -> Estimate:
        if trial.number not in self._estimates:
            run = self.folder.forgiving().run(trial.number)
            result = run.read_result()
            measured = result and self.plan.objective.returned(run, result)
            self._estimates[trial.number] = measured or Estimate(trial.merit or 0.0)
        return self._estimates[trial.number]

    def _drop_models(self) -> None:
        """Keep the best models, and those on the Pareto front."""
        settings = self.plan.settings
        unfit = [trial for trial in self.trials if trial.state == "complete" and not trial.feasible]
        order = ranking.leaders(self.trials) + [trial for trial in unfit if not trial.baseline]
        front = ranking.pareto_front(self.trials) if settings.pareto else []
        for trial in order[max(settings.keep_models, settings.confirmation.top) :]:
            if trial not in front:
                run = self.folder.run(trial.number)
                discard_checkpoints(run)
                remove_folder(run.model_path)

    def _new_manifest(self, command: Sequence[str]) -> Manifest:
        plan, folder = self.plan, self.folder
        return Manifest(
            name=folder.read_manifest().name if folder.exists() else folder.path.resolve().name,
            trials=max(self.capacity, len(self.trials)),
            parameters=plan.space.parameters,
            objective=plan.settings.objective,
            kl_budget=plan.settings.kl_budget,
            pareto=plan.settings.pareto,
            budget=plan.budget.amount if plan.budget else None,
            budget_unit=plan.budget.unit if plan.budget else None,
            reruns=plan.reruns,
            command=list(command),
            versions=versions("ray", "optuna"),
            space=identity(plan),
        )
