"""Divides a machine, or a cluster, between the trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from autotune.cluster.machine import Node
from autotune.config.run_config import RunConfig
from autotune.config.search_space import SearchSpace
from autotune.report.text import count
from autotune.run.snapshot_budget import budget_snapshots
from trainer.errors import InputError
from trainer.footprint import GB, PROCESS_BYTES, estimate
from trainer.tasks.defaults import DEVICE_DEFAULTS


@dataclass(frozen=True)
class Placement:
    cpus: int
    """For each process of a run, as is `gpus`."""
    gpus: float
    slots: int
    """Runs at a time."""
    shortage: str = field(default="", compare=False)
    """What holds `slots` down, if it is not the cores or the GPUs."""

    def bundles(self, config: RunConfig) -> list[dict[str, float]]:
        """Ray's placement group. Its first bundle is the coordinator's, which only waits."""
        bundle = {"CPU": self.cpus, "GPU": self.gpus}
        return [bundle] if processes(config) == 1 else [{}] + [bundle] * config.workers

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU{'s' * (self.gpus > 1)}" if self.gpus else ""
        why = f" ({self.shortage})" if self.shortage else ""
        return f"{self.slots} at a time{why}, with {count(self.cpus, 'core')}{gpus} a process"


def processes(config: RunConfig) -> int:
    return 1 if config.command else config.workers


def place(
    space: SearchSpace, nodes: Sequence[Node], runs: int, disk_bytes: float = math.inf
) -> Placement:
    """Refuses a trial that could never start, because Ray would wait for it for ever."""
    asked = space.settings.resources
    width = max(map(processes, space.corners))
    gpus = _gpus_each(space, nodes)
    cpus = asked.cpus or 1
    room = sum(_fitting(node, cpus, gpus) for node in nodes)
    if room < width:
        raise InputError(_too_big(nodes, width, cpus, gpus))
    if gpus:
        _refuse_cpu_sizes(space.base)
    slots, shortage = min(asked.concurrent or runs, room // width, runs), ""
    if asked.concurrent is None:
        needs = [_needs(config, gpus > 0, nodes, disk_bytes) for config in space.corners]
        host, disk = map(max, zip(*needs, strict=True))
        roomy = sum(min(_fitting(n, cpus, gpus), n.memory_bytes // host) for n in nodes)
        limits = {
            f"a process needs {host / GB:.3g} GB of memory with its snapshots": roomy // width,
            f"a trial needs up to {disk / GB:.3g} GB of disk": disk_bytes / max(disk, 1),
        }
        for reason, limit in limits.items():
            if limit < slots:
                slots, shortage = int(limit), reason
    slots = max(slots, 1)
    if asked.cpus is None:
        # The most threads with which the same number of trials still fits.
        cpus = max(
            threads
            for threads in range(1, max(node.cpus for node in nodes) + 1)
            if sum(_fitting(node, threads, gpus) for node in nodes) >= slots * width
        )
    return Placement(cpus, gpus, slots, shortage)


def _needs(config: RunConfig, on_gpu: bool, nodes: Sequence[Node], disk: float) -> tuple[int, int]:
    """The bytes of host memory for each of a trial's processes, and of disk for all of them."""
    if config.command:
        return PROCESS_BYTES, 0
    try:
        footprint = estimate(config, on_gpu)
    except InputError:  # The trial will say what is wrong with the model, if anything is.
        return PROCESS_BYTES, 0
    spare = max(node.memory_bytes for node in nodes) - footprint.host_bytes
    snapshots = budget_snapshots(footprint.state_bytes, config.watchdog, spare, disk)
    return footprint.host_bytes + snapshots.host_bytes // config.workers, snapshots.disk_bytes


def _refuse_cpu_sizes(config: RunConfig) -> None:
    """The config was made before the cluster was known, perhaps on a head node without a GPU."""
    toy = DEVICE_DEFAULTS.get(config.task or "", {}).get("cpu", {}).get("model.path")
    if config.model.device == "auto" and toy and config.model.path == toy:
        raise InputError(
            f"The trials would run on GPUs, with the small model that task={config.task} takes "
            "where there is none. Set model.device=cuda for the sizes that suit a GPU."
        )


def _gpus_each(space: SearchSpace, nodes: Sequence[Node]) -> float:
    asked, device = space.settings.resources.gpus, space.base.model.device
    if asked is None:
        present = any(node.gpus for node in nodes)
        return float(device == "cuda" or (device == "auto" and present))
    if asked > 1 and not space.base.command:
        raise InputError(
            f"resources.gpus is {asked:g}, but a worker uses one GPU; set workers={asked:g} instead"
        )
    if 0 < asked < 1 and max(map(processes, space.corners)) > 1:
        raise InputError("the workers of one trial cannot share a GPU; set resources.gpus=1")
    if asked == 0 and device == "cuda":
        raise InputError("model.device is cuda, but resources.gpus is 0")
    return asked


def _fitting(node: Node, cpus: int, gpus: float) -> int:
    """The processes that fit on a node. A share of a GPU cannot span two."""
    if not gpus:
        return node.cpus // cpus
    on_gpus = node.gpus * math.floor(1 / gpus + 1e-9) if gpus < 1 else node.gpus // int(gpus)
    return min(node.cpus // cpus, on_gpus)


def _too_big(nodes: Sequence[Node], width: int, cpus: int, gpus: float) -> str:
    where = "this machine" if len(nodes) == 1 else f"the cluster's {len(nodes)} nodes"
    on_gpus = f" and {gpus:g} GPU(s)" if gpus else ""
    return (
        f"a trial cannot fit {where}: it needs {width} worker(s) with {cpus} core(s){on_gpus} "
        f"each, and there are {sum(node.cpus for node in nodes)} core(s) and "
        f"{sum(node.gpus for node in nodes)} GPU(s). Lower `workers` or `resources`"
        f"{', set model.device=cpu' if gpus else ''}, or join a larger cluster with --address"
    )
