"""The Ray actors of one run: placing them, calling them all at once, and noticing a lost one."""

import ipaddress
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trainer.config import TrainerConfig
from trainer.errors import InputError, WorkerLost
from trainer.parallel.worker import Worker

_POLL_S = 1.0
# How long the other workers get to show that they met the same error, or that one of them died.
_SETTLE_S = 5.0
_BROKEN_LINK = ("gloo", "nccl", "connection reset", "connection closed")


class WorkerPool:
    def __init__(self, config: TrainerConfig) -> None:
        if not ray.is_initialized():
            raise RuntimeError("Start Ray before building a learner with several workers.")
        self._limits = config.parallel
        self._own_group = None
        group = ray.util.get_current_placement_group()
        if group is None or group.bundle_count != config.workers:
            group = self._own_group = ray.util.placement_group(_bundles(config), strategy="PACK")
        actor = ray.remote(concurrency_groups={"health": 1})(Worker)
        self.actors: list[Any] = [
            actor.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            ).remote(index, bundle)
            for index, bundle in enumerate(group.bundle_specs)
        ]

    def on_one_machine(self) -> bool:
        """Waits until every worker has been placed."""
        calls = [actor.host.remote() for actor in self.actors]
        limit_s = self._limits.placement_timeout_s
        if ray.wait(calls, num_returns=len(calls), timeout=limit_s)[1]:
            self._give_up(
                f"The cluster found no room for {len(calls)} workers within {limit_s:g} s "
                "(`parallel.placement_timeout_s`)."
            )
        hosts = set(self.wait(calls, "start"))
        return len(hosts) == 1 or all(ipaddress.ip_address(host).is_loopback for host in hosts)

    def wait(self, calls: Sequence[Any], doing: str) -> list[Any]:
        """The results of `calls`, which go to the workers in order."""
        started = time.monotonic()
        pending = list(calls)
        beats: dict[int, tuple[Any, float]] = {}
        while pending:
            done, pending = ray.wait(pending, timeout=_POLL_S)
            if not done:
                self._check_pulse(beats, doing)
                if time.monotonic() - started > self._limits.timeout_s:
                    self._give_up(
                        f"The workers did not finish `{doing}` within "
                        f"{self._limits.timeout_s:g} s (`parallel.timeout_s`)."
                    )
            elif error := _error_of(done[0]):
                self._fail(error, calls, doing)
        results: list[Any] = ray.get(list(calls))
        return results

    def _check_pulse(self, beats: dict[int, tuple[Any, float]], doing: str) -> None:
        for rank, actor in enumerate(self.actors):
            if rank not in beats or ray.wait([beats[rank][0]], timeout=0)[0]:
                beats[rank] = actor.host.remote(), time.monotonic()
            elif time.monotonic() - beats[rank][1] > self._limits.heartbeat_s:
                self._give_up(
                    f"Worker {rank} did not answer for {self._limits.heartbeat_s:g} s during "
                    f"`{doing}` (`parallel.heartbeat_s`)."
                )

    def _fail(self, first: RayError, calls: Sequence[Any], doing: str) -> NoReturn:
        """A worker that dies breaks the others' collectives, so the first error may be an echo."""
        wait_s = _SETTLE_S if isinstance(first, RayTaskError) else 0
        done, pending = ray.wait(list(calls), num_returns=len(calls), timeout=wait_s)
        errors = {calls.index(call): error for call in done if (error := _error_of(call))}
        for rank, error in errors.items():
            if not isinstance(error, RayTaskError):
                self._give_up(f"Worker {rank} died during `{doing}`.", error)
        cause = next((e.cause for e in errors.values() if not _is_broken_link(e.cause)), None)
        if cause is None:
            self._give_up(f"The workers lost touch with each other during `{doing}`.", first)
        if pending or len(errors) < len(calls) or not isinstance(cause, InputError):
            self.close()  # They are no longer in step.
        raise cause from first

    def _give_up(self, reason: str, cause: Exception | None = None) -> NoReturn:
        self.close()
        raise WorkerLost(reason) from cause

    def close(self) -> None:
        actors, self.actors = self.actors, []
        group, self._own_group = self._own_group, None
        if not ray.is_initialized():
            return
        for actor in actors:
            ray.kill(actor)
        if group is not None:
            ray.util.remove_placement_group(group)


def _error_of(call: Any) -> Any:
    try:
        ray.get(call)
    except RayError as error:
        return error
    return None


def _is_broken_link(error: BaseException) -> bool:
    """torch reports a peer that has gone as a plain RuntimeError."""
    return isinstance(error, RuntimeError) and any(w in str(error).lower() for w in _BROKEN_LINK)


def _bundles(config: TrainerConfig) -> list[dict[str, float]]:
    """A GPU each where there are any, and as many cores as still let every worker fit."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    has_gpus = any(node.get("GPU") for node in nodes)
    gpu = config.model.device == "cuda" or (config.model.device == "auto" and has_gpus)

    def room(cores: int) -> int:
        slots = [(node.get("CPU", 0) // cores, node.get("GPU", 0)) for node in nodes]
        return int(sum(min(by_cores, gpus) if gpu else by_cores for by_cores, gpus in slots))

    if room(1) < config.workers:
        raise InputError(
            f"`workers` is {config.workers}, but there is room for {room(1)}: each needs a core"
            f"{' and a GPU' if gpu else ''} of its own."
        )
    # A worker leaves the cores that go with the node's other GPUs to whoever uses those.
    most = max(
        n.get("CPU", 0) // (n["GPU"] if gpu else 1) for n in nodes if not gpu or n.get("GPU")
    )
    cores = next(c for c in range(max(int(most), 1), 0, -1) if room(c) >= config.workers)
    return [{"CPU": cores, **({"GPU": 1} if gpu else {})} for _ in range(config.workers)]
