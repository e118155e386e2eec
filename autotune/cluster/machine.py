"""What this machine offers, found without importing torch or Ray."""

import contextlib
import os
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory_bytes: int

    @classmethod
    def local(cls) -> "Node":
        return cls(cores(), gpus(), memory_bytes())


def cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        return max(1, min(count or 1, int(quota) // int(period)))
    return count or 1


def memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        return min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def gpus() -> int:
    """The NVIDIA GPUs that this process may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return _installed_gpus()
    names = [name for name in visible.split(",") if name.strip() not in ("", "-1")]
    return len(names) if names and _installed_gpus() else 0


def gpu_memory_bytes() -> int:
    """Of the smallest GPU; 0 where none says."""
    sizes = _nvidia_smi("--query-gpu=memory.total", "--format=csv,noheader,nounits")
    return min((int(mebibytes) * 2**20 for mebibytes in sizes if mebibytes.isdecimal()), default=0)


def _installed_gpus() -> int:
    return sum(line.startswith("GPU ") for line in _nvidia_smi("-L"))


@cache
def _nvidia_smi(*options: str) -> list[str]:
    try:
        said = subprocess.run(["nvidia-smi", *options], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [line.strip() for line in said.stdout.splitlines()]
