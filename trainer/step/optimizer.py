"""Fused AdamW over this worker's part of some weights, with state that is cheap to copy."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from trainer.algorithms.config import OptimizerConfig
from trainer.parallel.group import rows_of
from trainer.parallel.layout import WeightLayout

_EPSILON = 1e-8


class Optimizer:
    """The rate is an argument of each step, so restoring state cannot bring back an old one."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], config: OptimizerConfig, layout: WeightLayout
    ) -> None:
        self.parameters = dict(parameters)
        self.steps = 0
        self.ahead = False
        """The moments already hold the gradient of the next step, which was undone."""
        self._config = config
        self._layout = layout
        self._are_shards = any(map(layout.is_shard, parameters.values()))
        self._weights = [layout.local(parameter) for parameter in parameters.values()]
        self._means = [torch.zeros_like(weight) for weight in self._weights]
        self._squares = [torch.zeros_like(weight) for weight in self._weights]
        self._counts = torch.zeros(len(self._weights), device=self._weights[0].device)
        self._count_views = list(self._counts.unbind())
        self.tensors: dict[str, Tensor] = {}
        """This worker's rows of the live weights and moments. With `steps`, all of the state.

        Workers that hold whole copies also answer for some rows only, so that their snapshots and
        checkpoints together hold the state once.
        """
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the whole tensors."""
        kinds = {"weight": self._weights, "mean": self._means, "square": self._squares}
        for kind, tensors in kinds.items():
            for (name, whole), tensor in zip(parameters.items(), tensors, strict=True):
                self.tensors[f"{kind}/{name}"] = self._own_rows(torch.atleast_1d(tensor))
                self.shapes[f"{kind}/{name}"] = tuple(whole.shape) or (1,)

    def _own_rows(self, tensor: Tensor) -> Tensor:
        group = self._layout.group
        return tensor if self._are_shards else tensor[rows_of(len(tensor), group.rank, group.size)]

    def restored(self, steps: int, *, weights_only: bool = False) -> None:
        """Call this once `tensors` have been overwritten with those from after `steps` steps.

        Moments that were not restored keep the gradients that they have seen since. If that is one,
        another try at the same step need only move the weights again, at its new learning rate.
        """
        self.ahead = weights_only and self.steps == steps + 1
        moments = []
        if not weights_only:
            self.steps, moments = steps, [*self._means, *self._squares]
        if not self._are_shards:
            self._layout.group.exchange_rows(torch.atleast_1d([*self._weights, *moments]))

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def step(self, lr: float) -> float:
        """Use up the gradient and return its norm. One that is not finite changes nothing."""
        gradients = self._global_gradients()
        norm = self._norm(gradients)
        if math.isfinite(norm) and self.ahead:
            self._move_again(lr)
        elif math.isfinite(norm):
            self._counts.fill_(self.steps)
            self.steps += 1
            excess = (norm + 1e-6) / self._config.max_grad_norm
            adamw(
                self._weights,
                gradients,
                self._means,
                self._squares,
                [],
                self._count_views,
                fused=True,
                # The kernel divides by this as it reads, which saves clipping its own pass.
                grad_scale=self._counts.new_tensor(excess) if excess > 1 else None,
                amsgrad=False,
                beta1=self._config.betas[0],
                beta2=self._config.betas[1],
                lr=lr,
                weight_decay=self._config.weight_decay,
                eps=_EPSILON,
                maximize=False,
            )
            # The fused kernel does not mark its writes, and caches of the weights watch the mark.
            torch.autograd.graph.increment_version(self._weights)
        self.drop_gradients()
        return norm if math.isfinite(norm) else math.nan

    def _move_again(self, lr: float) -> None:
        """The last step of AdamW, from the moments that it left."""
        first, second = (1 - beta**self.steps for beta in self._config.betas)
        for weight, mean, square in zip(self._weights, self._means, self._squares, strict=True):
            weight.mul_(1 - lr * self._config.weight_decay)
            weight.addcdiv_(mean, square.div(second).sqrt_().add_(_EPSILON), value=-lr / first)
        self.ahead = False

    def _global_gradients(self) -> list[Tensor]:
        gradients = [
            # The fused kernel walks memory in order, whatever the strides.
            self._layout.local(p.grad).contiguous() if p.grad is not None else torch.zeros_like(m)
            for p, m in zip(self.parameters.values(), self._means, strict=True)
        ]
        if not self._are_shards:
            self._layout.group.sum(gradients)
        return gradients

    def _norm(self, gradients: list[Tensor]) -> float:
        square = nn.utils.get_total_norm(gradients, foreach=True).double().square()
        if self._are_shards:
            self._layout.group.sum([square])
        return math.sqrt(square)
