"""CUDA graphs: operations on fixed addresses, which run again without the Python around them."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

from tests.cuda_sim.card import card


class Graph:
    def __init__(self):
        self._calls = []
        self._made = set()
        """The storages that came into being during the capture."""
        self._borrowed = {}
        """The allocations from before it. As on a GPU, a graph does not keep them alive."""
        self._before = {}

    def record(self, operation, args, kwargs, inputs):
        for tensor in inputs:
            storage = tensor.untyped_storage()
            if storage._cdata not in self._made:
                self._borrowed[storage._cdata] = weakref.ref(tensor.allocation)
                if operation._schema.is_mutable and storage._cdata not in self._before:
                    self._before[storage._cdata] = storage, storage.clone()
        result = operation(*args, **kwargs)
        known = {tensor.untyped_storage()._cdata for tensor in inputs}
        new = [
            (place, tensor)
            for place, tensor in enumerate(tree_leaves(result))
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage()._cdata not in known
        ]
        self._made.update(tensor.untyped_storage()._cdata for _, tensor in new)
        if new or operation._schema.is_mutable:
            self._calls.append((operation, args, kwargs, new))
        return result

    def take_back_writes(self):
        """A capture computes nothing, but this one had to, to learn the shapes."""
        for storage, before in self._before.values():
            storage.copy_(before)
        self._before.clear()

    @torch.no_grad()
    def replay(self):
        if any(allocation() is None for allocation in self._borrowed.values()):
            raise RuntimeError("CUDA error: the graph uses memory that has been freed")
        card.replays += 1
        for operation, args, kwargs, new in self._calls:
            result = operation(*args, **kwargs)
            for place, tensor in new:
                tensor.copy_(result if isinstance(result, torch.Tensor) else result[place])


@contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    card.capturing = graph
    try:
        yield
    finally:
        card.capturing = None
        graph.take_back_writes()
    card.captures += 1
