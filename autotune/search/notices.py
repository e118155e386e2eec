"""What the first steps of a sweep reveal: what the probe saw, and whether the disk will do."""

import shutil
from collections.abc import Callable

from autotune.search.jobs import Job, Progress
from autotune.search.placement import Placement
from autotune.search.study import Study
from autotune.store.run_folder import RunFolder
from autotune.verbs.preflight import preflight
from trainer.algorithms.registry import algorithm_named
from trainer.footprint import GB

_STEPS_TO_JUDGE = 3
_COPIES_IN_A_CHECKPOINT = 3
"""The state itself, a snapshot to roll back to, and the next save while it is being written."""
_STATE_PER_MODEL = 3
"""AdamW keeps two numbers for each weight."""


class Notices:
    def __init__(self, study: Study, placement: Placement, say: Callable[[str], None]) -> None:
        self._study, self._placement, self._say = study, placement, say
        self._at: dict[RunFolder, int] = {}
        self._steps = self._state_bytes = 0
        self._seconds = 0.0
        self._validated = self._estimated = False

    @property
    def can_estimate(self) -> bool:
        """Once, after a few steps. Long runs do not wait for a validation to count its cost."""
        enough = self._steps >= _STEPS_TO_JUDGE and (self._validated or self._seconds > 60)
        return enough and not self._estimated

    def observe(self, job: Job, progress: Progress) -> None:
        for line in progress.lines:
            self._say(line)
        if progress.rewards:
            space = self._study.plan.space
            known = preflight(space)
            for warning in preflight(space, progress.rewards):
                if warning not in known:
                    self._say(f"warning: {warning}")
        if progress.end or progress.total_steps is None:
            return
        # A job's first report holds only the time to load its models.
        if job.folder in self._at:
            self._steps += progress.step - self._at[job.folder]
            self._seconds += progress.seconds
        self._at[job.folder] = progress.step
        self._validated |= progress.validated is not None
        self._state_bytes = max(self._state_bytes, progress.state_bytes)

    def estimate(self, trials: int) -> None:
        """Warn if so many trials will fill the disk."""
        self._estimated = True
        needed, path = self._disk_bytes(trials), self._study.folder.path
        if needed > (free := shutil.disk_usage(path).free):
            self._say(
                f"warning: the sweep will need about {needed / GB:.2g} GB of disk, and {path} has "
                f"{free / GB:.2g} GB free; lower keep_models or resources.concurrent, or use LoRA"
            )

    def _disk_bytes(self, trials: int) -> float:
        plan, base = self._study.plan, self._study.plan.space.base
        open_runs = trials if plan.has_population else min(trials, self._placement.slots)
        networks = (
            2 if algorithm_named(base.algorithm).needs_critic and not base.critic.shared else 1
        )
        kept = min(trials, plan.settings.keep_models + len(plan.baselines))
        models = kept * base.checkpoint.save_model / (_STATE_PER_MODEL * networks)
        return self._state_bytes * (open_runs * _COPIES_IN_A_CHECKPOINT + models)
