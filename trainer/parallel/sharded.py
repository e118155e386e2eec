"""FSDP2: each worker keeps some rows of every weight, gradient and optimizer moment."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from trainer.models.process import free_memory_at_once
from trainer.parallel.group import Group
from trainer.parallel.layout import WeightLayout
from trainer.sequences import from_tokens


class ShardedLayout(WeightLayout):
    sharded = True

    def __init__(self, group: Group, gpu: bool, offload: bool) -> None:
        super().__init__(group)
        if not gpu:
            free_memory_at_once()
        # Nothing changes a model's output in place, which is all that this warns about.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        self._mesh = init_device_mesh("cuda" if gpu else "cpu", (group.size,))
        self._offload = CPUOffloadPolicy(pin_memory=gpu) if offload else OffloadPolicy()

    def place(self, root: nn.Module, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
        # Shards and their gradients stay float32. Autocast sees to the activations.
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        # The root holds the output layer, which is used after its forward pass has ended.
        for module in (*layers, root):
            fully_shard(
                module,
                mesh=self._mesh,
                reshard_after_forward=module is not root,
                mp_policy=precision,
                offload_policy=self._offload,
            )
        units = [module for module in (*layers, root) if isinstance(module, FSDPModule)]
        for unit, earlier in zip(units, [units[0], *units], strict=False):
            # The loss weights already hold the global denominator, so gradients are summed.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            # FSDP2 would guess the order from past passes, which differ from worker to worker.
            unit.set_modules_to_backward_prefetch([earlier])
        # FSDP2 takes the first module that runs for the root, and sampling starts below it.
        with torch.no_grad():
            root(from_tokens([(0,)], [(0,)]))
        units[-1].reshard()

    @contextmanager
    def whole(self, root: nn.Module) -> Iterator[None]:
        """Workers stop sampling at different tokens, so they cannot gather layer by layer."""
        units = [module for module in root.modules() if isinstance(module, FSDPModule)]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit in units:
                unit.reshard()
                unit.set_reshard_after_forward(unit is not units[0], recurse=False)

    def idle_passes(self, passes: int) -> int:
        return max(self.group.gather([passes])) - passes
