"""The simulated card's accounts: its memory, and what the host has made it do."""

import weakref

import torch

GIB = 2**30


class Allocation:
    """Lives for as long as any tensor that uses its bytes."""

    def __init__(self, size):
        self.size = 0
        if card.allocated + size > card.capacity * card.fraction:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.size = size
        card.allocated += size
        card.peak = max(card.peak, card.allocated)

    def __del__(self):
        card.allocated -= self.size


class Card:
    def __init__(self):
        self.allocated = 0
        self._allocations = weakref.WeakValueDictionary()
        self.reset()

    def reset(self):
        self.capacity = 80 * GIB
        self.fraction = 1.0
        """The share that `set_per_process_memory_fraction` allows."""
        self.peak = self.allocated
        self.waits = 0
        """Times that the host stood still for the device."""
        self.launches = 0
        """Operations sent one by one, outside any graph."""
        self.captures = 0
        self.replays = 0
        self.capturing = None
        """The graph that is being captured."""

    def allocation_of(self, host):
        """Views of one storage share an allocation."""
        storage = host.untyped_storage()
        allocation = self._allocations.get(storage._cdata)
        if allocation is None:
            allocation = self._allocations[storage._cdata] = Allocation(storage.nbytes())
            allocation.storage = storage  # So that its address is not given to another.
        return allocation

    def wait(self, cause):
        if self.capturing:
            raise RuntimeError(f"CUDA error: {cause} is not permitted when stream is capturing")
        self.waits += 1


card = Card()
