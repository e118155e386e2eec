"""Counts the compute that a study spends, across restarts, and says what more it can afford."""

import math
import time

from autotune.config.run_config import RunConfig
from autotune.search.jobs import Job, Progress
from autotune.search.placement import Placement, processes
from autotune.search.plan import Plan
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Spent, TrialRecord
from trainer.errors import InputError

_SAVE_EVERY_S = 2
_TIME_MARGIN = 1.1
"""Time is only estimated, and confirmation must not be what runs out of it."""


class Spending:
    def __init__(
        self, folder: StudyFolder, plan: Plan, placement: Placement, trials: list[TrialRecord]
    ) -> None:
        self._folder, self._plan, self._placement = folder, plan, placement
        self._before = folder.read_spent()
        self._began = self._saved = time.monotonic()
        self._run_hours = self._gpu_hours = 0.0
        trials = [trial for trial in trials if not trial.copied_from]
        self._steps = {folder.run(t.number): t.steps for t in trials if t.state != "running"}
        unfinished = [folder.run(t.number) for t in trials if t.state == "running"]
        for run in unfinished + folder.forgiving().reruns():
            self._steps[run] = run.last_step()
        self._epoch_steps = max((t.steps for t in trials if t.state == "complete"), default=0)

    @property
    def spent(self) -> Spent:
        return Spent(
            steps=sum(self._steps.values()),
            hours=self._before.hours + (time.monotonic() - self._began) / 3600,
            gpu_hours=self._before.gpu_hours + self._gpu_hours,
            run_hours=self._before.run_hours + self._run_hours,
        )

    def count(self, job: Job, progress: Progress) -> None:
        if progress.total_steps is not None:
            self._steps[job.folder] = progress.step
            self._epoch_steps = progress.total_steps
        self._run_hours += progress.seconds / 3600
        self._gpu_hours += progress.seconds / 3600 * self._placement.gpus * processes(job.config)
        if progress.end or time.monotonic() - self._saved > _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        self._folder.write_spent(self.spent)
        self._saved = time.monotonic()

    def steps_left(self, config: RunConfig, folder: RunFolder | None = None) -> int:
        """With `epochs`, the length is unknown until a run has read the data."""
        total = self._epoch_steps if config.epochs else config.steps
        return max(0, total - (self._steps.get(folder, 0) if folder else 0))

    def reserve(self) -> int:
        """The steps that are kept for confirmation."""
        return self._plan.rerun_steps(max(map(self.steps_left, self._plan.space.corners)))

    def affordable_steps(self) -> float:
        """The steps that the rest of the budget pays for, as far as can be told."""
        budget, spent = self._plan.budget, self.spent
        if budget is None:
            return math.inf
        left = budget.amount - spent.of(budget.unit)
        if budget.unit == "steps" or left <= 0:
            return left
        if not spent.steps or not spent.run_hours:
            return math.inf
        used = spent.gpu_hours or spent.run_hours * self._placement.gpus
        if budget.unit == "hours":
            used = spent.run_hours / self._placement.slots
        return left / (_TIME_MARGIN * used / spent.steps)

    def affords(self, new_steps: int, owed_steps: int) -> bool:
        """Whether a new run fits, after `owed_steps` for those that are under way or promised."""
        in_hours = self._plan.budget is not None and self._plan.budget.unit == "hours"
        # One run cannot be spread over the slots.
        alone = new_steps * self._placement.slots if in_hours else 0
        return max(new_steps + owed_steps, alone) <= self.affordable_steps()

    def out_of_time(self) -> bool:
        """Steps are promised before a run starts, so only time can run out under one."""
        budget = self._plan.budget
        if budget is None or budget.unit == "steps":
            return False
        return self.spent.of(budget.unit) >= budget.amount


def check_budget(plan: Plan, placement: Placement | None) -> None:
    """Refuse a budget that cannot give an answer. `placement` is unknown before joining."""
    budget, base = plan.budget, plan.space.base
    if budget is None:
        return
    if budget.unit == "gpu-hours" and placement and not placement.gpus:
        raise InputError("the budget is in GPU-hours, but no trial uses a GPU; give it in hours")
    if budget.unit == "steps" and base.epochs is None:
        reserve = plan.rerun_steps(max(config.steps for config in plan.space.corners))
        if budget.amount < base.steps + reserve:
            confirming = f", and --confirm keeps {reserve} more" if reserve else ""
            raise InputError(
                f"a budget of {budget} is too small: one trial takes {base.steps}{confirming}"
            )
