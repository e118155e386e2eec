"""Runs the dispatcher's jobs side by side on Ray Tune.

Tune keeps no state that matters: each start gets a fresh experiment, and the study folder the rest.
"""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from autotune.search.dispatcher import Dispatcher
from autotune.search.jobs import Job, Order, Progress
from autotune.search.ray_tune.actor import Assignment, TrialActor

T = TypeVar("T")

_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "2",
    "RAY_AIR_NEW_OUTPUT": "0",
}


@dataclass
class _Sent:
    """A job that Tune has been given."""

    job: Job
    assignment: Assignment
    actor: Any = None
    """`None` until the cluster has found room for it."""
    heard_at: float = field(default_factory=time.monotonic)
    has_state: bool = False
    """Whether a pause would save anything."""
    hung: bool = False

    def kill_if_hung(self) -> None:
        config = self.job.config
        # A coordinator watches its own workers, and a supervisor its command.
        alone = config.workers == 1 and not config.command
        if alone and not self.hung and time.monotonic() - self.heard_at > config.parallel.timeout_s:
            self.hung = True
            ray.kill(self.actor)


class _Bridge:
    """Tune asks its searcher, scheduler, callback and stopper; the dispatcher answers for all."""

    def __init__(self, dispatcher: Dispatcher, first: Job, must_stop: Callable[[], bool]) -> None:
        self.sent: dict[str, _Sent] = {}
        self._dispatcher, self._must_stop = dispatcher, must_stop
        self._first: Job | None = first
        self._handler = signal.getsignal(signal.SIGUSR1)
        self._placed_at = time.monotonic()
        self._warm = False

    def suggest(self, trial_id: str) -> object:
        self._listen()
        if (sent := self._guarded(self._next)) is None:
            return None if self.sent else Searcher.FINISHED
        self.sent[trial_id] = sent
        return {"bundles": self._dispatcher.placement.bundles(sent.job.config)}

    def report(self, trial_id: str, progress: Progress) -> Order | None:
        self._listen()
        sent = self.sent.pop(trial_id) if progress.end else self.sent[trial_id]
        # An outside trainer saves when it chooses to.
        sent.heard_at, sent.has_state = time.monotonic(), not sent.job.config.command
        order = self._guarded(lambda: self._dispatcher.report(sent.job, progress))
        return order or (Order("pause") if self._dispatcher.stopping else None)

    def watch(self) -> bool:
        """Called several times a second. True once the sweep is stopping and all is saved."""
        self._listen()
        placed = [sent for sent in self.sent.values() if sent.actor is not None]
        for sent in placed:
            sent.kill_if_hung()
        if placed or not self.sent:
            self._placed_at = time.monotonic()
        else:
            self._stop_if_starved()
        if not self._warm and placed and len(placed) == len(self.sent):
            self._warm = True
            self._dispatcher.warm_up()
        return self._dispatcher.stopping and not any(sent.has_state for sent in placed)

    def _stop_if_starved(self) -> None:
        """Once nodes are lost, Ray would wait for ever."""
        limit_s = max(sent.job.config.parallel.placement_timeout_s for sent in self.sent.values())
        if time.monotonic() - self._placed_at > limit_s:
            self._dispatcher.stop(
                TimeoutError(
                    f"the cluster has had no room for a trial for {limit_s:g} s "
                    "(parallel.placement_timeout_s). The same command goes on once it has"
                )
            )

    def _next(self) -> _Sent | None:
        job, self._first = self._first or self._dispatcher.next_job(), None
        return _Sent(job, Assignment.of(job)) if job else None

    def _listen(self) -> None:
        # Tune takes SIGUSR1 for itself, and would end the trials without a checkpoint.
        if signal.getsignal(signal.SIGUSR1) is not self._handler:
            signal.signal(signal.SIGUSR1, self._handler)
        if self._must_stop():
            self._dispatcher.stop()

    def _guarded(self, call: Callable[[], T]) -> T | None:
        """Raised inside Tune, an error would cost the other trials their progress."""
        try:
            return call()
        except Exception as error:
            self._dispatcher.stop(error)
            return None


class _Hook:
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge


class _Searcher(_Hook, Searcher):  # type: ignore[misc]
    def suggest(self, trial_id: str) -> object:
        return self._bridge.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not error:
            self._bridge.report(trial_id, result["progress"])

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scheduler(_Hook, FIFOScheduler):  # type: ignore[misc]
    def on_trial_result(self, controller: object, trial: Trial, result: Any) -> object:
        # Tune's own STOP would leave the run no chance to write its result or a checkpoint.
        if order := self._bridge.report(trial.trial_id, result["progress"]):
            self._bridge.sent[trial.trial_id].actor.receive.remote(order)
        return self.CONTINUE

    def on_trial_error(self, controller: object, trial: Trial) -> None:
        sent = self._bridge.sent[trial.trial_id]
        if sent.hung:
            limit_s = sent.job.config.parallel.timeout_s
            reason = f"a step took longer than {limit_s:g} s (parallel.timeout_s)"
        elif "running low on memory" in Path(trial.error_file).read_text():
            reason = "its node ran out of memory"
        else:
            reason = "it crashed or was killed; see sweep.log"
        self._bridge.report(trial.trial_id, Progress(end="lost", reason=reason))


class _Starter(_Hook, tune.Callback):  # type: ignore[misc]
    def on_trial_start(self, iteration: int, trials: object, trial: Trial, **_: object) -> None:
        sent = self._bridge.sent[trial.trial_id]
        sent.actor, sent.heard_at = trial.temporary_state.ray_actor, time.monotonic()
        # An actor takes one caller's calls in order, so this arrives before its first step.
        sent.actor.assign.remote(sent.assignment)


class _Stopper(_Hook, tune.Stopper):  # type: ignore[misc]
    def __call__(self, trial_id: str, result: object) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._bridge.watch()


def run_jobs(
    dispatcher: Dispatcher, first: Job, must_stop: Callable[[], bool], scratch: Path | None
) -> None:
    """Run `first` and all that follows. On a cluster, `scratch` is a shared folder."""
    bridge = _Bridge(dispatcher, first, must_stop)
    pending = {"TUNE_MAX_PENDING_TRIALS_PG": str(dispatcher.placement.slots)}
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT | pending),
        # At its end Tune would look for result files, which it was told not to write.
        mock.patch("ray.tune.tune.ExperimentAnalysis"),
    ):
        tune.run(
            TrialActor,
            name="tune",
            storage_path=str(scratch or ray.get_runtime_context().get_temp_dir()),
            search_alg=_Searcher(bridge),
            scheduler=_Scheduler(bridge),
            stop=_Stopper(bridge),
            callbacks=[_Starter(bridge)],
            num_samples=-1,
            reuse_actors=True,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
