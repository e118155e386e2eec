"""The Ray actor that carries out one job after another, keeping its imports and models."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import ray
from ray import tune
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from autotune.config.run_config import RunConfig
from autotune.process.telemetry import switch_off_telemetry
from autotune.search.jobs import Execution, Job, Order, Progress, probe
from autotune.store.run_folder import RunFolder
from trainer.child import collect_seldom
from trainer.models.config import GPU_SHARE_VARIABLE
from trainer.parallel.shipping import Shipment, pack, unpack


@dataclass(frozen=True)
class Assignment:
    """A job, with what another node needs to run it."""

    job: Job
    cwd: Path
    shipment: Shipment | None

    @classmethod
    def of(cls, job: Job) -> "Assignment":
        shipment = None if job.config.command else pack(job.config)
        return cls(replace(job, folder=RunFolder(job.folder.path.absolute())), Path.cwd(), shipment)

    def arrive(self) -> Job:
        with suppress(OSError):  # another node may lack it, and only a `command` cares
            os.chdir(self.cwd)
        if self.shipment is None:
            return self.job
        config = unpack(self.shipment, self.job.config, self.job.folder.path / "code")
        return replace(self.job, config=cast(RunConfig, config))


Bundles = list[dict[str, float]]


class TrialActor(tune.Trainable):  # type: ignore[misc]
    """Tune's config holds only the resources. Tune writes it to disk, and a job may hold a key."""

    _execution: Execution | None = None

    @classmethod
    def default_resource_request(cls, config: dict[str, Bundles]) -> object:
        return tune.PlacementGroupFactory(config["bundles"]) if "bundles" in config else None

    def setup(self, config: dict[str, Bundles]) -> None:
        collect_seldom()
        switch_off_telemetry()
        self._bundles = config["bundles"]
        threads = str(int(self._bundles[-1]["CPU"]))
        os.environ.update(OMP_NUM_THREADS=threads, MKL_NUM_THREADS=threads)
        # Ray counts GPUs and their shares, but hides none from an actor that asked for none.
        if gpus := self._bundles[-1]["GPU"]:
            os.environ[GPU_SHARE_VARIABLE] = str(gpus)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._order: Order | None = None

    def reset_config(self, config: dict[str, Bundles]) -> bool:
        self.cleanup()
        self.setup(config)
        return True

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def receive(self, order: Order) -> None:
        self._order = order

    def step(self) -> dict[str, object]:
        self._execution = self._execution or Execution(self._assignment.arrive(), self._probe)
        order, self._order = self._order, None
        progress = self._execution.advance(order)
        return {"progress": progress, "done": progress.end is not None}

    def cleanup(self) -> None:
        execution, self._execution = self._execution, None
        if execution:
            execution.close()

    def _probe(self, config: RunConfig) -> Progress:
        """A coordinator has no GPU, so it borrows the first worker's, in a process that ends."""
        gpus = self._bundles[-1]["GPU"]
        if len(self._bundles) == 1 or not gpus:
            return probe(config)
        where = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), 0)
        task = ray.remote(num_gpus=gpus, max_calls=1, scheduling_strategy=where)(probe)
        return cast(Progress, ray.get(task.remote(config)))
