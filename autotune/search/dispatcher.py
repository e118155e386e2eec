"""Decides what runs next and what stops. It knows nothing of Ray, and keeps no state of its own
that the study folder does not hold."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from autotune.report.text import count
from autotune.search import confirmation, population
from autotune.search.budget import Spending
from autotune.search.jobs import Job, Order, Progress
from autotune.search.placement import Placement
from autotune.search.proposals import Params, Proposer
from autotune.search.pruning import Pruner, Validation
from autotune.search.study import Study
from autotune.store.ownership import claim
from autotune.store.run_folder import OUTSIDE_TRAINER, RunFolder
from autotune.store.run_records import RunResult
from autotune.store.study_records import TrialRecord
from autotune.verbs.preflight import preflight
from trainer.errors import InputError


class Dispatcher:
    def __init__(
        self, study: Study, placement: Placement, say: Callable[[str], None] = lambda _: None
    ) -> None:
        self.placement = placement
        self.stopping = False
        """Whether running jobs are being paused, and no more started."""
        self._error: Exception | None = None
        self._study, self._plan, self._say = study, study.plan, say
        self._spending = Spending(study.folder, study.plan, placement, study.trials)
        self._proposer = Proposer(study.plan.space, study.plan.earlier)
        self._proposal: Params | None = None
        self._pruner = Pruner(study.plan.settings)
        self._active: dict[RunFolder, Job] = {}
        self._restarts: Counter[RunFolder] = Counter()
        self._needs_probe = not self._spending.spent.steps and not self._plan.space.base.command
        self._probing: RunFolder | None = None
        self._objective_seen = self._plan.objective.name == "score"
        self._confirming = False
        self._stalled = False
        study.expect(self._expected_trials())
        population.hand_over(study)
        self._queue = deque(map(self._job, study.running))
        if study.running or len(study.trials) < study.capacity:
            self._recall_validations()

    @property
    def idle(self) -> bool:
        """After `next_job` has given nothing, this means that the sweep is over."""
        return not self._active

    def next_job(self) -> Job | None:
        self._stop_if_out_of_time()
        if self.stopping or self._stalled or len(self._active) >= self.placement.slots:
            return None
        if not self._queue and (
            not self._confirming or (self.idle and self._study.waiting_tries())
        ):
            self._queue.extend(self._new_trial())
        if not self._queue and self.idle:
            self._queue.extend(self._next_round())
        if not self._queue:
            self._stalled = True  # until a job reports, nothing can change
            return None
        self._study.check_inputs()
        job = self._queue.popleft()
        claim(job.folder, [*job.folder.names(), OUTSIDE_TRAINER])
        if self._needs_probe and self._probing is None:
            job, self._probing = replace(job, probe=True), job.folder
        self._active[job.folder] = job
        return job

    def report(self, job: Job, progress: Progress) -> Order | None:
        """Take in what a job has done, and say whether it is to end."""
        self._stalled = False
        if job.folder == self._probing:
            self._probing = None
        if progress.rewards or progress.step:
            self._needs_probe = False
        if progress.end:
            del self._active[job.folder]
            self._end(job, progress)
        self._spending.count(job, progress)
        self._check_objective(job, progress)
        self._tell_of_probe(progress)
        if progress.validated:
            self._study.expect(self._expected_trials())
        self._stop_if_out_of_time()
        if progress.end:
            return None
        if reason := self._reason_to_prune(job, progress):
            return Order("prune", reason)
        if self.stopping:
            return Order("pause")
        # Until the probe has answered, a job may load its models but takes no step.
        return Order("wait") if self._probing and not progress.step else None

    def stop(self, error: Exception | None = None) -> None:
        self.stopping = True
        self._error = self._error or error

    def close(self) -> None:
        """Raises whatever stopped the sweep."""
        if self._error is not None:
            raise self._error
        self._spending.save()

    def _tell_of_probe(self, progress: Progress) -> None:
        for line in progress.lines:
            self._say(line)
        if progress.rewards:
            known = preflight(self._plan.space)
            for warning in preflight(self._plan.space, progress.rewards):
                if warning not in known:
                    self._say(f"warning: {warning}")

    def _job(self, trial: TrialRecord) -> Job:
        return Job(
            self._plan.config_of(trial),
            self._study.folder.run(trial.number),
            trial.number,
            population.pause_at(self._study, trial),
        )

    def _new_trial(self) -> list[Job]:
        study, plan = self._study, self._plan
        if len(study.trials) >= study.capacity and not study.waiting_tries():
            return []
        begun = [trial.baseline for trial in study.current]
        baseline = next((name for name in plan.baselines if name not in begun), None)
        chosen = next(iter(study.waiting_tries()), None)
        if baseline and len(begun) < plan.trials:
            params: Params | None = plan.baseline_params(baseline)
        elif chosen is not None:
            params, baseline = chosen, None
        elif self._affords(min(map(self._spending.steps_left, plan.space.corners))):
            sampled = self._expected_trials() - len(plan.baselines)
            params = self._proposal or self._proposer.propose(study.current, sampled)
            # It may fit once another is pruned, and asking again would only favour short runs.
            self._proposal, baseline = params, None
        else:
            return []
        if params is None:
            return []
        draft = TrialRecord(number=0, state="running", params=params, baseline=baseline)
        if not self._affords(self._spending.steps_left(plan.config_of(draft))):
            return []
        self._proposal = None
        trial = study.begin(params, baseline, chosen=params is chosen)
        study.expect(self._expected_trials())
        return [self._job(trial)]

    def _owed_steps(self) -> int:
        """What the trials under way, paused members included, and confirmation may still take."""
        study = self._study
        runs = [(self._plan.config_of(t), study.folder.run(t.number)) for t in study.running]
        return sum(self._spending.steps_left(*run) for run in runs) + self._spending.reserve()

    def _affords(self, steps: int) -> bool:
        if self._plan.budget is None or not self._study.trials:
            return True
        if not steps and not self.idle:
            return False  # the first run has yet to tell how long an epoch is
        return self._spending.affords(steps, self._owed_steps())

    def _expected_trials(self) -> int:
        trials, plan = self._study.trials, self._plan
        if plan.budget is None:
            return max(self._study.capacity, len(trials))
        lengths = [t.steps for t in trials if t.state != "running" and not t.baseline]
        # One full run is counted in, so that a few early prunings promise little.
        typical = (sum(lengths) + self._spending.steps_left(plan.space.base)) / (len(lengths) + 1)
        more = (self._spending.affordable_steps() - self._owed_steps()) / max(typical, 1)
        more = max(0, int(more)) if math.isfinite(more) else self.placement.slots
        return max(len(trials), min(self._study.capacity, len(trials) + more))

    def _next_round(self) -> list[Job]:
        """What can only start once everything before it has ended."""
        study = self._study
        if study.running:
            population.exchange(study)
            return list(map(self._job, study.running))
        study.expect(len(study.trials))
        if not self._plan.confirm:
            return []
        self._confirming = True
        jobs = confirmation.confirm(study)
        needed = sum(self._spending.steps_left(job.config, job.folder) for job in jobs)
        budget = self._plan.budget
        if budget and budget.unit == "steps" and needed > self._spending.affordable_steps():
            self._say(f"Confirmation needs {needed} steps, and the budget has no room for them.")
            return []
        return jobs

    def _reason_to_prune(self, job: Job, progress: Progress) -> str | None:
        if job.trial is None or not progress.validated or not progress.total_steps:
            return None
        trial = self._study.trials[job.trial]
        validation = Validation.of(job.folder, progress.validated, self._plan.settings)
        pruning = validation and self._pruner.observe(job.trial, validation, progress.total_steps)
        if not pruning or trial.baseline or trial.chosen:
            return None
        self._study.update(trial.model_copy(update={"comparison": pruning.comparison}))
        return pruning.reason

    def _check_objective(self, job: Job, progress: Progress) -> None:
        """At the first validation, which for our own trainer comes before any step."""
        if self._objective_seen or (progress.step and not progress.validated):
            return
        if validated := [s for s in job.folder.read_metrics() if s.score is not None]:
            self._objective_seen = True
            try:
                self._plan.objective.check_measured(validated[0])
            except InputError as error:
                self.stop(error)

    def _recall_validations(self) -> None:
        """Rebuild the cut-offs from what the trials have recorded."""
        if self._plan.settings.scheduler not in ("asha", "median"):
            return
        for trial in self._study.trials:
            total_steps = self._spending.steps_left(self._plan.config_of(trial))
            run = self._study.folder.forgiving().run(trial.number)
            for signals in run.read_metrics():
                if validation := Validation.of(run, signals, self._plan.settings):
                    self._pruner.observe(trial.number, validation, total_steps)
            if trial.state != "running" and not trial.feasible:
                self._pruner.disqualify(trial.number)

    def _end(self, job: Job, progress: Progress) -> None:
        if progress.end == "refused" and self._plan.sweeps_inputs:
            self._fail(job, progress.reason)
        elif progress.end == "refused":
            self.stop(InputError(progress.reason))
        elif progress.end == "disk_full":
            self.stop(OSError(f"{progress.reason}. Free some space; the same command goes on"))
        elif progress.end == "lost" and job.folder.final_result() is None:
            self._restart(job, progress)
        elif progress.end != "paused":
            self._settle(job)

    def _restart(self, job: Job, progress: Progress) -> None:
        self._restarts[job.folder] += 1
        if self.stopping or self._restarts[job.folder] <= job.config.parallel.max_restarts:
            self._queue.appendleft(replace(job, probe=False, lost=progress.reason))
        else:
            times = count(self._restarts[job.folder], "time")
            self._fail(job, f"its process was lost {times}: {progress.reason}")

    def _fail(self, job: Job, reason: str | None) -> None:
        steps = job.folder.last_step()
        job.folder.write_result(RunResult(status="failed", reason=reason, steps=steps))
        self._settle(job)

    def _settle(self, job: Job) -> None:
        if job.trial is not None and not self._study.settle(job.trial).feasible:
            self._pruner.disqualify(job.trial)

    def _stop_if_out_of_time(self) -> None:
        if self.stopping or not self._spending.out_of_time():
            return
        unconfirmed = self._plan.confirm and not self._study.folder.read_confirmation()
        if self._active or self._queue or unconfirmed:
            self._say(
                f"The budget of {self._plan.budget} is spent. Unfinished runs are saved, and go "
                "on with a larger --budget."
            )
        self.stop()
