"""Runs the director's jobs side by side on Ray Tune, in actors that keep their models loaded.

Tune keeps no state that matters: each start gets a fresh experiment, and the study folder the rest.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast
from unittest import mock

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.space.run_config import RunConfig
from autotune.interrupts import StopRequest
from autotune.network import switch_off_telemetry
from autotune.search.director import Director
from autotune.search.jobs import Execution, Job, Order, Progress, probe
from autotune.search.nodes import relocated
from autotune.store.run_folder import RunFolder

T = TypeVar("T")

_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "2",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _Assignment:
    """A job with its share of the machine, in a form that Tune does not take apart."""

    def __init__(self, job: Job, bundles: list[dict[str, float]]) -> None:
        self.job, self.bundles = job, bundles
        self.cwd = Path.cwd()


class _Worker(tune.Trainable):  # type: ignore[misc]
    @classmethod
    def default_resource_request(cls, config: dict[str, _Assignment]) -> object:
        assignment = config.get("assignment")
        return tune.PlacementGroupFactory(assignment.bundles) if assignment else None

    def setup(self, config: dict[str, _Assignment]) -> None:
        assignment = config["assignment"]
        switch_off_telemetry()
        threads = str(int(assignment.bundles[-1]["CPU"]))
        os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
        with suppress(OSError):  # another node may lack it, and only a `command` cares
            os.chdir(assignment.cwd)
        self._execution = Execution(assignment.job, self._probe)
        self._bundles = assignment.bundles
        self._order: Order | None = None

    def _probe(self, config: RunConfig) -> Progress:
        """A coordinator has no GPU, so it borrows the first worker's, in a process that ends."""
        gpus = self._bundles[-1]["GPU"]
        if len(self._bundles) == 1 or not gpus:
            return probe(config)
        where = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), 0)
        task = ray.remote(num_gpus=gpus, max_calls=1, scheduling_strategy=where)(probe)
        return cast(Progress, ray.get(task.remote(config)))

    def reset_config(self, config: dict[str, _Assignment]) -> bool:
        self.cleanup()
        self.setup(config)
        return True

    def receive(self, order: Order) -> None:
        self._order = order

    def step(self) -> dict[str, object]:
        order, self._order = self._order, None
        progress = self._execution.advance(order)
        return {"progress": progress, "done": progress.end is not None}

    def cleanup(self) -> None:
        self._execution.close()


class _Bridge:
    """Tune asks its searcher, its scheduler and its stopper; the director answers for all."""

    def __init__(
        self, director: Director, first: Job, stop: StopRequest, moved: dict[str, str]
    ) -> None:
        self._director, self._stop, self._moved = director, stop, moved
        self._first: Job | None = first
        self._jobs: dict[str, Job] = {}
        self._begun: set[str] = set()
        self._handler = signal.getsignal(signal.SIGUSR1)

    def suggest(self, trial_id: str) -> object:
        self._listen()
        job, self._first = self._first or self._guarded(self._director.next_job), None
        if job is None:
            return None if self._jobs else Searcher.FINISHED
        self._jobs[trial_id] = job
        folder = RunFolder(job.folder.path.absolute())
        sent = replace(job, config=relocated(job.config, self._moved), folder=folder)
        return {"assignment": _Assignment(sent, self._director.placement.bundles(job.config))}

    def report(self, trial_id: str, progress: Progress) -> Order | None:
        self._listen()
        job = self._jobs[trial_id]
        if not job.config.command:  # an outside trainer saves when it chooses to
            self._begun.add(trial_id)
        if progress.end:
            del self._jobs[trial_id]
            self._begun.discard(trial_id)
        order = self._guarded(lambda: self._director.report(job, progress))
        return order or (Order("pause") if self._director.stopping else None)

    def nothing_to_save(self) -> bool:
        """A job that has not begun may be waiting for a node that never comes."""
        self._listen()
        return self._director.stopping and not self._begun

    def _listen(self) -> None:
        # Tune takes SIGUSR1 for itself, and would end the trials without a checkpoint.
        if signal.getsignal(signal.SIGUSR1) is not self._handler:
            signal.signal(signal.SIGUSR1, self._handler)
        if self._stop.signal:
            self._director.stop()

    def _guarded(self, call: Callable[[], T]) -> T | None:
        """Raised inside Tune, an error would cost the other trials their progress."""
        try:
            return call()
        except Exception as error:
            self._director.stop(error)
            return None


class _Searcher(Searcher):  # type: ignore[misc]
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge

    def suggest(self, trial_id: str) -> object:
        return self._bridge.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not error:
            self._bridge.report(trial_id, result["progress"])

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scheduler(FIFOScheduler):  # type: ignore[misc]
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge

    def on_trial_result(self, controller: object, trial: Trial, result: Any) -> object:
        # Tune's own STOP would leave the run no chance to write its result or a checkpoint.
        if order := self._bridge.report(trial.trial_id, result["progress"]):
            trial.temporary_state.ray_actor.receive.remote(order)
        return self.CONTINUE

    def on_trial_error(self, controller: object, trial: Trial) -> None:
        with open(trial.error_file) as file:
            out_of_memory = "running low on memory" in file.read()
        reason = "its node ran out of memory" if out_of_memory else "it crashed or was killed"
        self._bridge.report(trial.trial_id, Progress(end="lost", reason=reason))


class _Stopper(tune.Stopper):  # type: ignore[misc]
    def __init__(self, bridge: _Bridge) -> None:
        self._bridge = bridge

    def __call__(self, trial_id: str, result: object) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._bridge.nothing_to_save()


def run_jobs(
    director: Director, first: Job, stop: StopRequest, scratch: Path | None, moved: dict[str, str]
) -> None:
    """Run `first` and all that follows.

    On a cluster, `scratch` is a folder that every node can write, and `moved` says where reward
    files have been copied for the nodes that lack them.
    """
    bridge = _Bridge(director, first, stop, moved)
    scratch = scratch or Path(ray.get_runtime_context().get_temp_dir())
    pending = {"TUNE_MAX_PENDING_TRIALS_PG": str(director.placement.slots)}
    # At its end Tune would look for result files, which it was told not to write.
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT | pending),
        mock.patch("ray.tune.tune.ExperimentAnalysis"),
    ):
        tune.run(
            _Worker,
            name="tune",
            storage_path=str(scratch),
            search_alg=_Searcher(bridge),
            scheduler=_Scheduler(bridge),
            stop=_Stopper(bridge),
            num_samples=-1,
            reuse_actors=True,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
