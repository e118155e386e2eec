"""Divides a machine, or a cluster, between the trials."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.cluster.machine import Node
from autotune.config.run_config import RunConfig
from autotune.config.search_space import SearchSpace
from autotune.report.text import count
from trainer.errors import InputError

_PROCESS_BYTES = 2 * 2**30
"""What a worker needs with torch and the smallest model."""


@dataclass(frozen=True)
class Placement:
    cpus: int
    """For each process of a run, as is `gpus`."""
    gpus: float
    slots: int
    """Runs at a time."""

    def bundles(self, config: RunConfig) -> list[dict[str, float]]:
        """Ray's placement group. Its first bundle is the coordinator's, which only waits."""
        bundle = {"CPU": self.cpus, "GPU": self.gpus}
        return [bundle] if processes(config) == 1 else [{}] + [bundle] * config.workers

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU{'s' * (self.gpus > 1)}" if self.gpus else ""
        return f"{self.slots} at a time, with {count(self.cpus, 'core')}{gpus} a process"


def processes(config: RunConfig) -> int:
    return 1 if config.command else config.workers


def place(space: SearchSpace, nodes: Sequence[Node], runs: int) -> Placement:
    """Refuses a trial that could never start, because Ray would wait for it for ever."""
    asked = space.settings.resources
    width = max(map(processes, space.corners))
    gpus = _gpus_each(space, nodes)
    cpus = asked.cpus or 1
    room = sum(_fitting(node, cpus, gpus) for node in nodes)
    if room < width:
        raise InputError(_too_big(nodes, width, cpus, gpus))
    roomy = sum(min(_fitting(n, cpus, gpus), n.memory_bytes // _PROCESS_BYTES) for n in nodes)
    slots = max(1, min(asked.concurrent or roomy // width, room // width, runs))
    if asked.cpus is None:
        # The most threads with which the same number of trials still fits.
        cpus = max(
            threads
            for threads in range(1, max(node.cpus for node in nodes) + 1)
            if sum(_fitting(node, threads, gpus) for node in nodes) >= slots * width
        )
    return Placement(cpus, gpus, slots)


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
