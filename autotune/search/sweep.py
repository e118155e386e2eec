"""One sweep from start to end: check, lock the folder, start Ray, run, and leave nothing behind."""

import shutil
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from autotune.cluster import nodes
from autotune.cluster.connection import ray_cluster, ray_is_running
from autotune.cluster.machine import Node
from autotune.config import keys
from autotune.config.loading import flatten
from autotune.process.interrupts import Interrupted, deferred_signals
from autotune.report import quiet
from autotune.report.live import live_view
from autotune.report.mirrors import mirroring
from autotune.run.snapshots import disk_room
from autotune.search.budget import check_budget
from autotune.search.dispatcher import Dispatcher
from autotune.search.placement import Placement, place
from autotune.search.plan import Plan, make_plan
from autotune.search.reopening import refuse_changes
from autotune.search.request import SweepRequest
from autotune.search.study import Study
from autotune.search.tries import parse_tries
from autotune.store.ownership import owned, refuse_taken
from autotune.store.study_folder import StudyFolder
from autotune.verbs import training
from autotune.verbs.preflight import preflight
from trainer.section import Is


def check(plan: Plan, folder: StudyFolder, address: str | None) -> Placement | None:
    """Refuse all that can be known to be wrong before Ray starts.

    Returns how this machine will be divided, or `None` where a cluster is to be joined.
    """
    # Corners are many, and mostly read the same files.
    for config in {
        _inputs(flatten(c)): c for c in reversed([*plan.baselines.values(), *plan.space.corners])
    }.values():
        training.check(config)
    refuse_taken(folder)
    refuse_changes(folder, plan)
    placement = None if address or ray_is_running() else _place(plan, [Node.local()], folder)
    check_budget(plan, placement)
    return placement


def warnings(plan: Plan) -> list[str]:
    found = preflight(plan.space)
    if (base := plan.space.base).command:
        from autotune.outside.command import reaches

        found += [
            f"`{key}` is swept but cannot matter: `command` has no placeholder for it"
            for key in plan.space.parameters
            if not key.startswith("watchdog.") and not reaches(base, base.command, key)
        ]
    if plan.baselines and plan.trials <= len(plan.baselines):
        found.append(
            f"the baselines take all {plan.trials} trials, so nothing is searched; raise --trials, "
            "or set `baselines: []`"
        )
    if plan.settings.trials and plan.trials < plan.settings.trials:
        found.append(f"the grid and the baselines make only {plan.trials} trials")
    return found


def run_sweep(
    request: SweepRequest, plan: Plan, placement: Placement | None, *, show_progress: bool = False
) -> None:
    """`placement` comes from `check`. Raises `Interrupted` once every run has been saved."""
    folder = request.folder
    with owned(folder), deferred_signals() as stop, ExitStack() as stack:
        folder.stop_path.unlink(missing_ok=True)  # It was meant for a sweep that has since died.
        stack.callback(folder.stop_path.unlink, missing_ok=True)
        stack.enter_context(quiet.log_to(folder.log_path))
        if (space := plan.space.kept_in(folder.from_python_path)) != plan.space:
            plan = make_plan(space, confirm=plan.confirm)
        scratch = None
        if placement is None:
            stack.enter_context(ray_cluster(request.address, say=quiet.say))
            placement = _place(plan, nodes.cluster_nodes(), folder)
            check_budget(plan, placement)
            nodes.check_shared(folder.path, plan.configs)
            scratch = folder.scratch_path.absolute()
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        study = Study(folder, plan, request.command())
        folder.add_tries(parse_tries(plan, request.tries))
        stack.enter_context(mirroring(folder, plan.space.base.tracking))
        say: Callable[[str], None] = quiet.say if show_progress else lambda _: None
        dispatcher = Dispatcher(study, placement, say)
        if show_progress:
            stack.enter_context(live_view(folder))
        _run(dispatcher, lambda: bool(stop.signal) or folder.stop_path.exists(), scratch)
        if stop.signal:
            raise Interrupted(stop.signal)
        if folder.stop_path.exists():
            raise Interrupted(signal.SIGINT, "`autotune stop`")


def _run(dispatcher: Dispatcher, must_stop: Callable[[], bool], scratch: Path | None) -> None:
    first = dispatcher.next_job()
    if first is None:
        return  # a finished study needs no Ray
    with ray_cluster():
        from autotune.search.ray_tune.executor import run_jobs

        if not must_stop():
            run_jobs(dispatcher, first, must_stop, scratch)
    dispatcher.close()


def _place(plan: Plan, machines: list[Node], folder: StudyFolder) -> Placement:
    return place(plan.space, machines, max(plan.trials, plan.reruns), disk_room(folder.path))


def _inputs(flat: Mapping[str, object]) -> str:
    outside = ("task", "command", "rollout.engine", "algorithm")
    return repr([flat[key] for key in flat if keys.marked(key, Is.PATH) or key in outside])
