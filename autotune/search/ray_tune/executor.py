"""Runs the dispatcher's jobs side by side on Ray Tune.

Tune keeps no state that matters: each start gets a fresh experiment, and the study folder the rest.
"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from autotune.process.environment import variables
from autotune.search.dispatcher import Dispatcher
from autotune.search.jobs import Job, Order, Progress
from autotune.search.ray_tune.actor import Assignment, TrialActor

_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "2",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _Over(Exception):
    """Ends Tune, which then stops its actors, and neither saves nor analyses its experiment."""


@dataclass
class _Sent:
    """A job that Tune has been given."""

    job: Job
    assignment: Assignment
    actor: Any = None
    """`None` until the cluster has found room for it."""
    heard_at: float = 0.0
    has_state: bool = False
    """Whether a pause would save anything."""
    hung: str | None = None

    def kill_if_hung(self) -> None:
        config, silent_s = self.job.config, time.monotonic() - self.heard_at
        # A coordinator watches its own workers, and a supervisor its command.
        alone = config.workers == 1 and not config.command
        if alone and not self.hung and silent_s > (limit_s := config.parallel.timeout_s):
            self.hung = f"a step took longer than {limit_s:g} s (parallel.timeout_s)"
            ray.kill(self.actor)


class _Bridge(tune.Callback):  # type: ignore[misc]
    """Tells the dispatcher all that happens in Tune, and passes on its orders."""

    def __init__(self, dispatcher: Dispatcher, first: Job, must_stop: Callable[[], bool]) -> None:
        self._dispatcher, self._must_stop = dispatcher, must_stop
        self._first: Job | None = first
        self._sent: dict[str, _Sent] = {}
        self._handler = signal.getsignal(signal.SIGUSR1)
        self._placed_at = time.monotonic()

    def setup(self, **_: object) -> None:
        # Tune has just taken SIGUSR1, and would end the trials without a checkpoint.
        if signal.getsignal(signal.SIGUSR1) is not self._handler:
            signal.signal(signal.SIGUSR1, self._handler)

    def suggest(self, trial_id: str) -> object:
        with self._asking():
            job, self._first = self._first or self._dispatcher.next_job(), None
            if job:
                self._sent[trial_id] = _Sent(job, Assignment.of(job))
                return {"bundles": self._dispatcher.placement.bundles(job.config)}
        if not self._sent:
            raise _Over
        return None

    def on_trial_start(self, trial: Trial, **_: object) -> None:
        sent = self._sent[trial.trial_id]
        sent.actor, sent.heard_at = trial.temporary_state.ray_actor, time.monotonic()
        # An actor takes one caller's calls in order, so this arrives before its first step.
        sent.actor.assign.remote(sent.assignment)

    def on_trial_result(self, trial: Trial, result: dict[str, Progress], **_: object) -> None:
        progress, order = result["progress"], None
        sent = self._sent.pop(trial.trial_id) if progress.end else self._sent[trial.trial_id]
        # An outside trainer saves when it chooses to.
        sent.heard_at, sent.has_state = time.monotonic(), not sent.job.config.command
        with self._asking():
            order = self._dispatcher.report(sent.job, progress)
        # Tune's own STOP would leave the run no chance to write its result or a checkpoint.
        if not progress.end and (order or self._dispatcher.stopping):
            sent.actor.receive.remote(order or Order("pause"))

    def on_trial_error(self, trial: Trial, **_: object) -> None:
        reason = "it crashed or was killed; see sweep.log"
        if "running low on memory" in Path(trial.error_file).read_text():
            reason = "its node ran out of memory"
        lost = Progress(end="lost", reason=self._sent[trial.trial_id].hung or reason)
        self.on_trial_result(trial, {"progress": lost})

    def on_step_end(self, **_: object) -> None:
        """Called several times a second."""
        placed = [sent for sent in self._sent.values() if sent.actor is not None]
        if placed or not self._sent:
            self._placed_at = time.monotonic()
        with self._asking():
            for sent in placed:
                sent.kill_if_hung()
            # Once nodes are lost, Ray would wait for ever.
            limits = [sent.job.config.parallel.placement_timeout_s for sent in self._sent.values()]
            if limits and time.monotonic() - self._placed_at > max(limits):
                raise TimeoutError(
                    f"the cluster has had no room for a trial for {max(limits):g} s "
                    "(parallel.placement_timeout_s). The same command goes on once it has"
                )
        if self._dispatcher.stopping and not any(sent.has_state for sent in placed):
            raise _Over

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Raised inside Tune, an error would cost the other trials their progress."""
        if self._must_stop():
            self._dispatcher.stop()
        try:
            yield
        except Exception as error:
            self._dispatcher.stop(error)


class _Searcher(Searcher):  # type: ignore[misc]
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self.suggest = bridge.suggest

    def on_trial_complete(self, *_: object, **__: object) -> None:
        """The bridge has heard of it."""

    def save(self, checkpoint_path: str) -> None:
        """There is nothing to save."""


def run_jobs(
    dispatcher: Dispatcher, first: Job, must_stop: Callable[[], bool], scratch: Path | None
) -> None:
    """Run `first` and all that follows. On a cluster, `scratch` is a shared folder."""
    bridge = _Bridge(dispatcher, first, must_stop)
    pending = {"TUNE_MAX_PENDING_TRIALS_PG": str(dispatcher.placement.slots)}
    with variables(_ENVIRONMENT | pending), suppress(_Over):
        tune.run(
            TrialActor,
            name="tune",
            storage_path=str(scratch or ray.get_runtime_context().get_temp_dir()),
            search_alg=_Searcher(bridge),
            callbacks=[bridge],
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
