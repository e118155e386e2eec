"""Checks, at the start, that the nodes of a joined cluster can do the work."""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.cluster.machine import Node
from autotune.config import keys
from autotune.config.loading import flatten
from autotune.config.run_config import RunConfig
from trainer.errors import InputError
from trainer.section import Is

_ANSWER_S = 120
_APPEAR_S = 5
"""A network file system may take a moment to show a new file."""


def cluster_nodes() -> list[Node]:
    import ray

    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [
        Node(int(offer.get("CPU", 0)), int(offer.get("GPU", 0)), int(offer.get("memory", 0)))
        for offer in offers
    ]


def check_shared(folder: Path, configs: Sequence[RunConfig]) -> None:
    """Refuse a folder of results, data or a model that some node cannot see."""
    token = folder.absolute() / f".shared-{secrets.token_hex(8)}"
    token.touch()
    try:
        lacking = _ask_nodes(token, sorted({path for c in configs for path in _local_paths(c)}))
    finally:
        token.unlink()
    if host := lacking.get(str(token)):
        raise InputError(
            f"node {host} cannot see {token.parent}; choose a folder on a file system that "
            "every node mounts at the same path"
        )
    for path, host in lacking.items():
        raise InputError(f"node {host} cannot see {path}; put it on a shared file system")


def _local_paths(config: RunConfig) -> Iterator[str]:
    """Reward functions are left out, because they travel with each job."""
    for key, value in flatten(config).items():
        if keys.marked(key, Is.PATH):
            for path in map(str, value if isinstance(value, list) else [value]):
                if os.path.isabs(path) and os.path.exists(path) and not path.endswith(".py"):
                    yield path


def _ask_nodes(token: Path, paths: list[str]) -> dict[str, str]:
    """Each path that some node lacks, with the name of one such node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    look = ray.remote(num_cpus=0)(_missing)
    answers = {
        node["NodeManagerHostname"] + f" ({node['NodeID'][:8]})": look.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(token, paths)
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    }
    lacking: dict[str, str] = {}
    for host, answer in answers.items():
        try:
            lacking |= dict.fromkeys(ray.get(answer, timeout=_ANSWER_S), host)
        except ray.exceptions.RayError as error:
            raise InputError(
                f"node {host} cannot run autotune; install the same version on every node "
                f"({str(error).strip().splitlines()[-1]})"
            ) from error
    return lacking


def _missing(token: Path, paths: list[str]) -> list[str]:
    deadline = time.monotonic() + _APPEAR_S
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return [path for path in (str(token), *paths) if not os.path.exists(path)]
