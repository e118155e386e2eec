"""One sweep from start to end: check, lock the folder, start Ray, run, and leave nothing behind."""

import json
import os
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autotune.cluster import nodes
from autotune.cluster.connection import ray_cluster, ray_is_running
from autotune.cluster.machine import Node
from autotune.config import keys, paths
from autotune.config.from_python import kept
from autotune.config.layers import parse_overrides
from autotune.config.loading import ConfigSource, Overrides, flatten
from autotune.config.search_space import SearchSpace, load_search_space
from autotune.config.upgrades import same_defaults
from autotune.judge.ranking import YOURS
from autotune.outside.command.placeholders import reaches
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
from autotune.search.study import Study
from autotune.store.ownership import owned, refuse_taken
from autotune.store.study_folder import StudyFolder
from autotune.verbs import training
from autotune.verbs.preflight import preflight
from trainer.section import Is


@dataclass(frozen=True)
class Sweep:
    """Its arguments, from the command line or from Python."""

    space: ConfigSource
    overrides: Overrides = ()
    study: Path | None = None
    trials: int | None = None
    budget: str | None = None
    confirm: bool = False
    preset: str | None = None
    address: str | None = None
    tries: Sequence[str] = ()

    @property
    def folder(self) -> StudyFolder:
        name = "space" if isinstance(self.space, Mapping) else Path(self.space).stem
        return StudyFolder(self.study or Path("studies", name))

    @cached_property
    def plan(self) -> Plan:
        options = {"trials": self.trials, "budget": self.budget}
        given = parse_overrides(self.overrides) | {
            k: v for k, v in options.items() if v is not None
        }
        space = load_search_space(self.space, given, self.preset)
        if (stored := self._stored) and not same_defaults(stored, flatten(space.base)):
            former = replace(space, former=True)
            space = former if same_defaults(stored, flatten(former.base)) else space
        return self._plan_for(space)

    @cached_property
    def _stored(self) -> Mapping[str, object]:
        """The space of the study that is resumed, if there is one."""
        folder = self.folder
        return folder.read_manifest().space if folder.exists() and folder.has_work() else {}

    def _plan_for(self, space: SearchSpace) -> Plan:
        begun = self._stored.get("baselines")
        yours = not isinstance(begun, list) or YOURS in begun
        return make_plan(space, confirm=self.confirm, tries=self.tries, yours=yours)

    def check(self) -> Placement | None:
        """Refuse all that can be known to be wrong before Ray starts.

        Returns how this machine will be divided, or `None` where a cluster is to be joined.
        """
        configs = [*self.plan.baselines.values(), *self.plan.space.corners]
        # Corners are many, and mostly read the same files.
        for config in {_inputs(flatten(c)): c for c in reversed(configs)}.values():
            training.check(config)
        refuse_taken(self.folder)
        refuse_changes(self.folder, self.plan)
        placement = None if self.address or ray_is_running() else self._place([Node.local()])
        check_budget(self.plan, placement)
        return placement

    def warnings(self) -> list[str]:
        plan, found = self.plan, preflight(self.plan.space)
        if (base := plan.space.base).command:
            found += [
                f"`{key}` is swept but cannot matter: `command` has no placeholder for it"
                for key in plan.space.parameters
                if not key.startswith("watchdog.") and not reaches(base, base.command, key)
            ]
        if plan.baselines and plan.trials <= len(plan.baselines):
            found.append(
                f"the baselines take all {plan.trials} trials, so nothing is searched; raise "
                "--trials, or set `baselines: []`"
            )
        if plan.settings.trials and plan.trials < plan.settings.trials:
            found.append(f"the grid and the baselines make only {plan.trials} trials")
        return found

    def run(self, placement: Placement | None, *, show_progress: bool = False) -> None:
        """`placement` comes from `check`. Raises `Interrupted` once every run has been saved."""
        folder, plan = self.folder, self.plan
        with owned(folder), deferred_signals() as stop, ExitStack() as stack:
            folder.stop_path.unlink(missing_ok=True)  # It was meant for a sweep that has died.
            stack.callback(folder.stop_path.unlink, missing_ok=True)
            stack.enter_context(quiet.log_to(folder.log_path))
            if (space := plan.space.kept_in(folder.from_python_path)) != plan.space:
                plan = self._plan_for(space)
            scratch = None
            if placement is None:
                stack.enter_context(ray_cluster(self.address, say=quiet.say))
                placement = self._place(nodes.cluster_nodes())
                check_budget(plan, placement)
                nodes.check_shared(folder.path, plan.configs)
                scratch = folder.scratch_path.absolute()
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            study = Study(folder, plan, self._command())
            folder.add_tries(plan.tries)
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

    def _place(self, machines: list[Node]) -> Placement:
        runs = max(self.plan.trials, self.plan.reruns)
        return place(self.plan.space, machines, runs, disk_room(self.folder.path))

    def _command(self) -> list[str]:
        """The command that repeats the sweep, without this machine's absolute paths."""
        overrides = parse_overrides(self.overrides)
        if isinstance(self.space, Mapping):
            return []  # only Python can repeat it
        overrides.pop("accept_changes", None)  # it was meant for one change, not every later one
        words = ["autotune", "sweep", os.path.relpath(self.space)]
        for key, value in overrides.items():
            value = paths.relative(key, kept(value, self.folder.from_python_path), Path())
            words.append(f"{key}={value if isinstance(value, str) else json.dumps(value)}")
        words += ["--study", os.path.relpath(self.study)] if self.study else []
        for name in ("trials", "budget", "preset", "address"):
            words += [f"--{name}", str(value)] if (value := getattr(self, name)) else []
        return words + ["--confirm"] * self.confirm


def _run(dispatcher: Dispatcher, must_stop: Callable[[], bool], scratch: Path | None) -> None:
    first = dispatcher.next_job()
    if first is None:
        return  # a finished study needs no Ray
    with ray_cluster():
        from autotune.search.ray_tune.executor import run_jobs

        if not must_stop():
            run_jobs(dispatcher, first, must_stop, scratch)
    dispatcher.close()


def _inputs(flat: Mapping[str, object]) -> str:
    outside = ("task", "command", "rollout.engine", "algorithm")
    return repr([flat[key] for key in flat if keys.marked(key, Is.PATH) or key in outside])
