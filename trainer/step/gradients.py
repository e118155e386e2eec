"""The gradient of one mini-batch, summed over micro-batches."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.algorithms.aggregation import loss_weights
from trainer.algorithms.base import LossInputs, TokenLosses
from trainer.algorithms.kl import estimate_kl, update_kl
from trainer.algorithms.loading import load_loss
from trainer.algorithms.losses.clip import value_loss
from trainer.algorithms.registry import needs_responses
from trainer.config import TrainerConfig
from trainer.episodes.episode import joined
from trainer.models.batches import micro_batches
from trainer.sequences import Sequences
from trainer.step.batch import Batch, Targets, distinct_rows
from trainer.step.models import Models
from trainer.step.settings import StepSettings


class _Inputs(NamedTuple):
    """What the losses know about each token."""

    copies: Tensor
    """How many responses this one stands for. `weight` counts them already."""
    weight: Tensor
    importance: Tensor
    unmoved: Tensor
    """1 where the policy is still the old one, so that its ratio is 1 whatever the rounding."""
    old_logprobs: Tensor
    reference_logprobs: Tensor
    advantages: Tensor
    old_values: Tensor
    returns: Tensor


@dataclass(frozen=True)
class MiniBatch:
    """One worker's share of a mini-batch. Its loss weights are those of the whole."""

    sequences: Sequences
    inputs_KBT: Tensor
    """The K fields of `_Inputs`, stacked so that they reach the device in one copy."""
    tokens: int
    """In all shares together, as is `importance`."""
    importance: float
    taught: bool = False
    """Whether the rows are demonstrations, whose log-likelihood is all that counts."""


class Totals(NamedTuple):
    """Sums over tokens."""

    policy_loss: float
    value_loss: float
    clipped: float
    update_kl: float


class Gradients:
    def __init__(self, config: TrainerConfig, models: Models) -> None:
        self._config = config
        self._models = models
        self._policy = models.policy
        self._loss = load_loss(config.actor.loss)
        self._needs_responses = needs_responses(config.actor.loss)
        self._checkpointing = config.model.gradient_checkpointing
        self._offloading = False

    def mini_batch(self, batch: Batch, targets: Targets, rows: list[int], first: bool) -> MiniBatch:
        part = batch.select(rows)
        mask_BT = part.sequences.mask_BT
        limit = self._config.rollout.max_response_tokens
        weights_BT = loss_weights(mask_BT, self._config.actor.loss_aggregation, limit)
        sums = part.importance_BT.sum(1), targets.advantages_BT[rows].where(mask_BT, 0).sum(1)
        alike = part.groups_B, part.rewards_B, part.ended_B, *sums
        firsts, kinds_B = distinct_rows(part.sequences, *(column.tolist() for column in alike))
        copies_B = torch.bincount(kinds_B, part.counts_B)[kinds_B].float()
        own = list(self._models.layout.group.share([row for row in firsts if copies_B[row]]))
        if not own:
            # A row of no weight keeps this worker in step with the others.
            own, copies_B = [0], torch.zeros_like(copies_B)
        inputs = _Inputs(
            mask_BT * copies_B[:, None],
            weights_BT * copies_B[:, None],
            part.importance_BT,
            mask_BT * float(first and not self._policy.backbone.placement.exact),
            part.old_logprobs_BT,
            part.reference_logprobs_BT,
            *(target_BT[rows] for target_BT in targets),
        )
        return MiniBatch(
            part.sequences.select(own),
            torch.stack(inputs)[:, own],
            int(mask_BT.sum()),
            float(sums[0] @ part.counts_B.float()),
        )

    def lessons(self, batch: Batch, rows: list[int]) -> MiniBatch | None:
        """The demonstrations of these rows' prompts. Each weighs as much as its group would.

        That is, if all of the group's responses were that demonstration, with an advantage of 1.
        So a batch in which all are taught is a step of supervised training.
        """
        groups = batch.groups_B[rows].tolist()
        if not (taught := sorted({*groups} & batch.lessons.keys())):
            return None
        stand_ins = (
            batch.lessons.get(g, batch.episodes[row]) for g, row in zip(groups, rows, strict=True)
        )
        lengths_B1 = torch.tensor([[len(one.tokens)] for one in stand_ins])
        mask_BT, limit = (
            torch.arange(int(lengths_B1.max())) < lengths_B1,
            self._config.rollout.max_response_tokens,
        )
        weights_B = loss_weights(mask_BT, self._config.actor.loss_aggregation, limit)[:, 0]
        share = list(self._models.layout.group.share(taught))
        own = share or taught[:1]  # A row of no weight keeps this worker in step with the others.
        sequences = joined([batch.lessons[group] for group in own]).sequences
        weights_b = torch.bincount(torch.tensor(groups), weights_B)[own] * bool(share)
        return MiniBatch(sequences, (sequences.mask_BT * weights_b[:, None])[None], 0, 0, True)

    def accumulate(self, mini: MiniBatch, settings: StepSettings) -> Tensor:
        """Add this worker's part to the gradients, and return its part of the `Totals`."""
        batches = micro_batches(mini.sequences, self._policy.max_tokens)
        idle = self._models.layout.idle_passes(len(batches))
        totals = torch.zeros(len(Totals._fields), device=self._policy.device)
        offload = torch.autograd.graph.save_on_cpu(pin_memory=True) if self._offloading else None
        for number, rows in enumerate([*batches, *[range(1)] * idle]):
            part = mini.sequences.select(rows)
            inputs_KN = mini.inputs_KBT[:, rows[0] : rows[-1] + 1][:, part.mask_BT]
            if number >= len(batches):
                inputs_KN = torch.zeros_like(inputs_KN)
            inputs_KN = inputs_KN.to(self._policy.device)
            with offload or nullcontext():
                if mini.taught:
                    self._teach(part, inputs_KN[0])
                else:
                    self._backward(part, inputs_KN, settings, totals)
        return totals

    def _teach(self, part: Sequences, weights_N: Tensor) -> None:
        def chunk_loss(chunk: slice, logprobs_n: Tensor, entropy_n: Tensor | None) -> Tensor:
            return -logprobs_n @ weights_N[chunk]

        policy, targets_N = self._policy, part.responses_BT[part.mask_BT]
        temperature = self._config.rollout.temperature
        policy.head.loss(policy.hidden(part), targets_N, temperature, chunk_loss).backward()

    def _backward(
        self, part: Sequences, inputs_KN: Tensor, settings: StepSettings, totals: Tensor
    ) -> None:
        models = self._models
        needed = settings.algorithm.needs_critic
        critic, head = (models.critic, models.value_head) if needed else (None, None)
        if critic is not None:
            self._value_loss(critic(part), inputs_KN, totals).backward()
        if head is None and not settings.train_policy:
            return
        with torch.set_grad_enabled(settings.train_policy):
            hidden_NH = self._policy.hidden(part)
        losses = []
        if settings.train_policy:
            losses.append(self._policy_loss(part, hidden_NH, inputs_KN, settings, totals))
        if head is not None:
            weight = self._config.critic.loss_weight
            losses.append(weight * self._value_loss(head(hidden_NH), inputs_KN, totals))
        torch.autograd.backward(losses)

    def _value_loss(self, values_N: Tensor, inputs_KN: Tensor, totals: Tensor) -> Tensor:
        inputs = _Inputs(*inputs_KN)
        losses_N = value_loss(values_N, inputs.old_values, inputs.returns, self._config.critic.clip)
        loss = losses_N @ inputs.weight
        totals[1] += loss.detach()
        return loss

    def _policy_loss(
        self,
        part: Sequences,
        hidden_NH: Tensor,
        inputs_KN: Tensor,
        settings: StepSettings,
        totals: Tensor,
    ) -> Tensor:
        entropy_coef, temperature = settings.knobs.entropy_coef, self._config.rollout.temperature
        targets_N = part.responses_BT[part.mask_BT].to(self._policy.device)
        whole = self._by_response(part, hidden_NH, inputs_KN) if self._needs_responses else None

        def chunk_loss(chunk: slice, logprobs_n: Tensor, entropy_n: Tensor | None) -> Tensor:
            inputs = _Inputs(*inputs_KN[:, chunk])
            if whole is None:
                real_n = torch.ones_like(logprobs_n, dtype=torch.bool)
                losses_n, clipped_n = self._token_losses(logprobs_n, inputs, real_n)
                loss = losses_n @ (inputs.weight * inputs.importance)
            else:
                losses_n, clipped_n, gradient_n = whole[:, chunk]
                loss = losses_n.sum() + (logprobs_n - logprobs_n.detach()) @ gradient_n
            moved_n = update_kl(inputs.old_logprobs, logprobs_n.detach(), inputs.advantages)
            moved_n *= inputs.importance
            totals[0] += loss.detach()
            totals[2:] += torch.stack([clipped_n, moved_n]) @ inputs.copies
            if settings.loss_kl_coef:
                kl_n = estimate_kl(logprobs_n, inputs.reference_logprobs, settings.loss_estimator)
                loss = loss + settings.loss_kl_coef * (kl_n @ inputs.weight)
            if entropy_n is not None:
                loss = loss - entropy_coef * (entropy_n @ inputs.weight)
            return loss

        return self._policy.head.loss(
            hidden_NH, targets_N, temperature, chunk_loss, with_entropy=entropy_coef > 0
        )

    def _token_losses(self, logprobs: Tensor, inputs: _Inputs, mask: Tensor) -> TokenLosses:
        old = torch.where(inputs.unmoved > 0, logprobs.detach(), inputs.old_logprobs)
        known = old, inputs.reference_logprobs, inputs.advantages
        return self._loss(LossInputs(logprobs, *known, mask, self._config.actor))

    def _by_response(self, part: Sequences, hidden_NH: Tensor, inputs_KN: Tensor) -> Tensor:
        """Each token's weighted loss, clip mark, and gradient with respect to its log-probability.

        The output layer is differentiated a chunk of tokens at a time, and a chunk may end inside a
        response. So a loss over whole responses is worked out first, in a pass of its own.
        """
        mask_BT = part.mask_BT.to(self._policy.device)
        logprobs_N = self._policy.head.logprobs(
            hidden_NH, part.responses_BT[part.mask_BT], self._config.rollout.temperature
        ).requires_grad_()
        logprobs_BT = logprobs_N.new_zeros(mask_BT.shape).masked_scatter(mask_BT, logprobs_N)
        inputs_KBT = inputs_KN.new_zeros(len(inputs_KN), *mask_BT.shape)
        inputs = _Inputs(*inputs_KBT.masked_scatter_(mask_BT, inputs_KN))
        losses_BT, clipped_BT = self._token_losses(logprobs_BT, inputs, mask_BT)
        losses_N = (losses_BT * inputs.weight * inputs.importance)[mask_BT]
        (gradient_N,) = torch.autograd.grad(losses_N.sum(), logprobs_N)
        return torch.stack([losses_N.detach(), clipped_BT[mask_BT], gradient_N])

    def economize(self, mini: MiniBatch) -> str | None:
        """The next way to need less memory. None of them changes the gradient."""
        if self._models.layout.sharded:
            # The other workers are waiting inside the pass that failed, so it cannot start over.
            raise MemoryError(
                "Out of memory while computing sharded gradients. Resume with `model.max_tokens` "
                f"below {self._policy.max_tokens}, `model.gradient_checkpointing` or "
                "`parallel.offload`."
            )
        if remedy := self._models.halve_budget(mini.sequences):
            return remedy
        if not self._checkpointing:
            self._checkpointing = True
            self._models.enable_gradient_checkpointing()
            return "gradient checkpointing"
        if not self._offloading and self._policy.device.type != "cpu":
            self._offloading = True
            return "activations offloaded to the host"
        return None
