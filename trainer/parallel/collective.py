"""A group of workers joined by `torch.distributed`: gloo on CPUs, NCCL on GPUs."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from trainer.parallel.group import Group, rows_of

T = TypeVar("T")

# Smaller tensors cost more in round trips than in bytes, so they travel together.
_LARGE_ELEMENTS = 2**18
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def serve_store(host: str) -> TCPStore:
    """Left to itself, torch's store would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class DistributedGroup(Group):
    def __init__(
        self,
        rank: int,
        size: int,
        meeting: Path | tuple[str, int],
        own_host: str,
        gpu: bool,
        timeout_s: float,
    ) -> None:
        """The workers meet in a file if they are on one machine, else at the first one's port."""
        self.rank, self.size = rank, size
        timeout = timedelta(seconds=timeout_s)
        store: Store
        if isinstance(meeting, Path):
            store = FileStore(str(meeting), size)
            os.environ.update(dict.fromkeys(_INTERFACE_VARIABLES, _interface("127.0.0.1") or "lo"))
        else:
            store = TCPStore(*meeting, timeout=timeout)
            if interface := _interface(own_host):
                os.environ.update({v: os.environ.get(v, interface) for v in _INTERFACE_VARIABLES})
        store.set_timeout(timeout)
        backend = "cpu:gloo,cuda:nccl" if gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)

    def gather(self, items: Sequence[T]) -> list[T]:
        parts: list[list[T]] = [[] for _ in range(self.size)]
        dist.all_gather_object(parts, list(items))
        return [item for part in parts for item in part]

    def sum(self, tensors: Sequence[Tensor]) -> None:
        small = [tensor for tensor in tensors if tensor.numel() < _LARGE_ELEMENTS]
        large = [tensor for tensor in tensors if tensor.numel() >= _LARGE_ELEMENTS]
        joined = [torch.cat([tensor.flatten() for tensor in small])] if small else []
        for pending in [dist.all_reduce(tensor, async_op=True) for tensor in large + joined]:
            pending.wait()
        if joined:
            sums = joined[0].split([tensor.numel() for tensor in small])
            torch._foreach_copy_(small, [s.view_as(t) for s, t in zip(sums, small, strict=True)])

    def exchange_rows(self, tensors: Sequence[Tensor]) -> None:
        parts = [(t[rows_of(len(t), r, self.size)], r) for t in tensors for r in range(self.size)]
        for pending in [dist.broadcast(part, r, async_op=True) for part, r in parts if len(part)]:
            pending.wait()


def _interface(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (a.address for a in own)), None)
