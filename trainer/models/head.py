"""The output layer, a chunk of tokens at a time: tokens × vocabulary logits are never held."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.backbone import Backbone
from trainer.models.config import CHUNK_LOGITS
from trainer.models.packed.agreement import agrees, once, probe_tokens
from trainer.models.packed.blocked_head import BlockedHead
from trainer.models.packed.dense import Dense
from trainer.models.packed.matmul import Project

LossFn = Callable[[slice, Tensor, Tensor | None], Tensor]
"""From a chunk's place among the tokens, its log-probabilities and its entropy, to its loss."""

_MIN_CHUNK_TOKENS = 128
# Matrix kernels work on this many columns at a time.
_CHUNK_MULTIPLE = 64
_MIN_BLOCKED_VOCABULARY = 4096


class Head:
    def __init__(self, backbone: Backbone, fast: bool) -> None:
        self._backbone = backbone
        self._placement = backbone.placement
        self._layer: Any = backbone.model.get_output_embeddings()
        self.vocabulary_size, self.hidden_size = self._layer.weight.shape
        self._output_type, self._is_linear = once(
            "head", backbone.model, self._placement, self._examine
        )
        is_matrix = fast and self._is_linear and type(self._layer) is nn.Linear
        self._matrix = Dense(self._layer) if is_matrix else None

    def logits(self, hidden_nH: Tensor) -> Tensor:
        with self._placement.autocast():
            logits_nV: Tensor = (self._layer if self._is_linear else self._own_logits)(hidden_nH)
        return logits_nV.float()

    def fixed(self, fix: Callable[[Dense], Project]) -> Project:
        """`logits` for decoding, with the output layer replaced by what `fix` makes of it."""
        if not self._matrix:
            return self.logits
        project, dtype = fix(self._matrix), self._placement.dtype
        return lambda hidden_nH: project(hidden_nH.to(dtype)).float()

    @torch.no_grad()
    def logprobs(self, hidden_NH: Tensor, targets_N: Tensor, temperature: float) -> Tensor:
        targets_N = targets_N.to(hidden_NH.device)
        if blocked := self._blocked(temperature):
            return blocked.logprobs(hidden_NH, targets_N)
        parts = [
            self._measure(hidden_NH[chunk], targets_N[chunk], temperature, with_entropy=False)[0]
            for chunk in self._chunks(len(targets_N))
        ]
        return torch.cat(parts)

    @torch.no_grad()
    def kl_from(
        self, other: "Head", own_NH: Tensor, others_NH: Tensor, temperature: float
    ) -> Tensor:
        """At each place, the KL of this head's whole distribution from the other's."""
        parts = []
        for chunk in self._chunks(len(own_NH)):
            own_nV = (self.logits(own_NH[chunk]) / temperature).log_softmax(1)
            others_nV = (other.logits(others_NH[chunk]) / temperature).log_softmax(1)
            parts.append((own_nV.exp() * (own_nV - others_nV)).sum(1))
        return torch.cat(parts)

    def loss(
        self,
        hidden_NH: Tensor,
        targets_N: Tensor,
        temperature: float,
        loss_fn: LossFn,
        with_entropy: bool = False,
    ) -> Tensor:
        """The sum of `loss_fn` over the chunks, each differentiated while its logits exist.

        Gradients flow through the arguments of `loss_fn` only.
        """
        chunks, targets_N = self._chunks(len(targets_N)), targets_N.to(hidden_NH.device)

        def chunk_loss(chunk: slice, hidden_nH: Tensor) -> Tensor:
            measures = self._measure(hidden_nH, targets_N[chunk], temperature, with_entropy)
            return loss_fn(chunk, *measures)

        blocked = self._blocked(temperature)
        if len(chunks) == 1 and not blocked:
            return chunk_loss(chunks[0], hidden_NH)
        weights = self._trainable_weights()
        if blocked:
            loss, grads = blocked.loss(hidden_NH.detach(), targets_N, chunks, loss_fn, with_entropy)
        else:
            loss, grads = _differentiate(chunk_loss, chunks, hidden_NH.detach(), weights)
        attached: Tensor = _KnownGradients.apply(loss, grads, hidden_NH, *weights)  # type: ignore[no-untyped-call]
        return attached

    def _measure(
        self, hidden_nH: Tensor, targets_n: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        logits_nV = self.logits(hidden_nH)
        all_nV = (logits_nV if temperature == 1 else logits_nV / temperature).log_softmax(1)
        entropy_n = -(all_nV.exp() * all_nV).sum(1) if with_entropy else None
        return all_nV.gather(1, targets_n[:, None])[:, 0], entropy_n

    def _chunks(self, tokens: int) -> list[slice]:
        budget = CHUNK_LOGITS[self._placement.device.type]
        size = max(_MIN_CHUNK_TOKENS, budget // self.vocabulary_size)
        size += -size % _CHUNK_MULTIPLE
        return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]

    def _blocked(self, temperature: float) -> BlockedHead | None:
        suits = (
            self._matrix
            and self._layer.bias is None
            and self._placement.device.type == "cpu"
            and self._placement.dtype == torch.float32
            and self.vocabulary_size >= _MIN_BLOCKED_VOCABULARY
        )
        return BlockedHead(self._layer.weight, temperature) if suits else None

    def _trainable_weights(self) -> list[Tensor]:
        """Of the output layer, and of whatever else the model applies after its decoder."""
        weights = {id(weight): weight for weight in self._layer.parameters()}
        if not self._is_linear:
            inside = {id(weight) for weight in self._backbone.decoder.parameters()}
            weights |= {id(w): w for w in self._backbone.model.parameters() if id(w) not in inside}
        return [weight for weight in weights.values() if weight.requires_grad]

    def _own_logits(self, hidden_nH: Tensor) -> Tensor:
        """The model's own last steps, such as scaling or capping, with its decoder stood in for."""
        decoder = self._backbone.decoder
        output = self._output_type(last_hidden_state=hidden_nH[None])
        tokens = hidden_nH.new_zeros(1, len(hidden_nH), dtype=torch.long)
        decoder.forward = lambda *_, **__: output
        try:
            logits_nV: Tensor = self._backbone.model(input_ids=tokens, use_cache=False).logits[0]
        finally:
            del decoder.forward
        return logits_nV

    def _examine(self) -> tuple[Any, bool]:
        """The decoder's output type, and whether the logits are just the output layer's."""
        model, placement = self._backbone.model, self._placement
        name = f"{model.name_or_path} ({model.config.model_type})"
        tokens = torch.tensor([probe_tokens(model)], device=self._layer.weight.device)
        outputs: list[Any] = []
        hook = self._backbone.decoder.register_forward_hook(lambda *call: outputs.append(call[2]))
        with hook, placement.autocast():
            logits_nV = model(input_ids=tokens, use_cache=False).logits[0]
        if outputs:
            self._output_type, hidden_nH = type(outputs[0]), outputs[0][0][0]
            # Large enough to reach any cap.
            loud_nH = 1000 * hidden_nH
            with placement.autocast():
                if agrees(self._own_logits(hidden_nH), logits_nV, placement):
                    return self._output_type, self._own_logits(loud_nH).equal(self._layer(loud_nH))
        raise InputError(
            f"{name} is not supported: its logits do not follow from its decoder's final states."
        )


def _differentiate(
    chunk_loss: Callable[[slice, Tensor], Tensor],
    chunks: Sequence[slice],
    hidden_NH: Tensor,
    weights: Sequence[Tensor],
) -> tuple[Tensor, list[Tensor]]:
    total, grad_NH = hidden_NH.new_zeros(()), torch.empty_like(hidden_NH)
    sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
    for chunk in chunks:
        hidden_nH = hidden_NH[chunk].requires_grad_()
        loss = chunk_loss(chunk, hidden_nH)
        grads = torch.autograd.grad(loss, [hidden_nH, *weights], materialize_grads=True)
        total += loss.detach()
        grad_NH[chunk] = grads[0]
        for weight_sum, grad in zip(sums, grads[1:], strict=True):
            weight_sum += grad
    return total, [grad_NH, *(own.to(w.dtype) for own, w in zip(sums, weights, strict=True))]


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the graph with gradients that are already worked out."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # With no other reference left, autograd keeps these tensors instead of copying them.
        grads = ctx.__dict__.pop("grads")
        if not (scale.is_cpu and scale == 1):
            torch._foreach_mul_(grads, scale)
        return None, None, *(grads.pop(0) for _ in range(len(grads)))
