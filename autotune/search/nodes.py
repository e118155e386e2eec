"""Checks, at the start, that the nodes of a joined cluster can run the sweep."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.search.placement import Node
from autotune.space.loading import flatten, with_values
from autotune.space.paths import PATH_KEYS
from autotune.space.run_config import RunConfig
from autotune.store.study_folder import StudyFolder
from trainer.errors import InputError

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


def check_shared(folder: StudyFolder, configs: Sequence[RunConfig]) -> dict[str, str]:
    """Refuse a study folder, data or a model that some node cannot see.

    A reward file that a node lacks is copied into the study. Returns where each has gone.
    """
    token = folder.path.absolute() / f".shared-{secrets.token_hex(8)}"
    token.touch()
    try:
        lacking = _ask_nodes(token, sorted({path for c in configs for path in _local_paths(c)}))
    finally:
        token.unlink()
    moved = {}
    for path, host in lacking.items():
        if path == str(token):
            raise InputError(
                f"node {host} cannot see {token.parent}; put --study on a file system that every "
                "node mounts at the same path"
            )
        if not path.endswith(".py"):
            raise InputError(f"node {host} cannot see {path}; put it on a shared file system")
        moved[path] = str(_copy_code(Path(path), folder))
    return moved


def relocated(config: RunConfig, moved: dict[str, str]) -> RunConfig:
    values = {}
    for key, value in flatten(config).items():
        if key in PATH_KEYS and isinstance(value, str):
            file, colon, name = value.partition(":")
            if file in moved:
                values[key] = moved[file] + colon + name
    return with_values(config, values) if values else config


def _local_paths(config: RunConfig) -> Iterator[str]:
    for key, value in flatten(config).items():
        if key in PATH_KEYS:
            for text in value if isinstance(value, list) else [value]:
                path = str(text).partition(":")[0]
                if os.path.isabs(path) and os.path.exists(path):
                    yield path


def _copy_code(file: Path, folder: StudyFolder) -> Path:
    """With the Python files beside it, which it may import."""
    target = folder.code_path.absolute() / file.stem
    target.mkdir(parents=True, exist_ok=True)
    for sibling in file.parent.glob("*.py"):
        shutil.copyfile(sibling, target / sibling.name)
    return target / file.name


def _ask_nodes(token: Path, paths: list[str]) -> dict[str, str]:
    """Each path that some node lacks, the token first, with the name of one such node."""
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
    return dict(sorted(lacking.items(), key=lambda item: item[0] != str(token)))


def _missing(token: Path, paths: list[str]) -> list[str]:
    deadline = time.monotonic() + _APPEAR_S
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return [path for path in (str(token), *paths) if not os.path.exists(path)]
