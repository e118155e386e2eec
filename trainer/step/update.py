"""Epochs of mini-batch updates."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from trainer.algorithms.importance import weighted_mean
from trainer.algorithms.kl import HALF_PRECISION_KL, estimate_kl, update_kl
from trainer.config import TrainerConfig
from trainer.signals import Signals
from trainer.state.position import Stream, permutation
from trainer.step.batch import Batch, Targets
from trainer.step.gradients import Gradients, MiniBatch, Totals
from trainer.step.models import Models
from trainer.step.optimizer import Optimizer
from trainer.step.out_of_memory import Retrier
from trainer.step.settings import StepSettings

# Update KL is measured on a quarter of the responses, within the tokens that it takes to steady it.
_MEASURED_SHARE = 0.25
_FEWEST_TOKENS, _ENOUGH_TOKENS = 256, 4096


class Updater:
    def __init__(self, config: TrainerConfig, models: Models, retrier: Retrier) -> None:
        self._config = config
        self._models = models
        self._retrier = retrier
        self._gradients = Gradients(config, models)
        self._before_BT: Tensor | None = None
        layout = models.layout
        self.optimizers = {
            "policy": Optimizer(models.policy.named_parameters(), config.actor, layout)
        }
        if parameters := models.critic_parameters():
            self.optimizers["critic"] = Optimizer(parameters, config.critic, layout)

    def update(
        self, batch: Batch, targets: Targets, settings: StepSettings, stop_kl: float | None
    ) -> Signals:
        """Returns the batch's signals with the losses and gradient norms filled in."""
        self._models.relax_budget()
        self._before_BT = None
        if settings.train_policy and self._models.policy.backbone.placement.dtype != torch.float32:
            # In half precision the sampler's rounding alone would read as a tenth of a good step.
            self._before_BT = self._models.logprobs(batch.sequences.select(_measured(batch)))
        done: list[Totals] = []
        policy_norms: list[float] = []
        critic_norms: list[float] = []
        for rows in self._mini_batches(batch, settings.knobs.epochs):
            mini = self._gradients.mini_batch(batch, targets, rows, first=not done)
            lessons = self._gradients.lessons(batch, rows) if settings.train_policy else None
            totals = self._gradient(mini, lessons, settings)
            # This pass saw, for free, how far the earlier mini-batches have moved the policy.
            if done and stop_kl is not None and totals.update_kl > stop_kl * mini.importance:
                self._drop_gradients()
                break
            done.append(totals._replace(clipped=totals.clipped / mini.tokens))
            if settings.algorithm.needs_critic:
                critic_norms.append(self.optimizers["critic"].step(settings.critic_lr))
            if settings.train_policy:
                policy_norms.append(self.optimizers["policy"].step(settings.lr))
                self._models.engine.weights_changed()
        mean = Totals(*map(fmean, zip(*done, strict=True)))
        return replace(
            batch.signals,
            value_loss=mean.value_loss if critic_norms else None,
            critic_grad_norm=fmean(critic_norms) if critic_norms else None,
            policy_loss=mean.policy_loss if policy_norms else None,
            clip_fraction=mean.clipped if policy_norms else None,
            grad_norm=fmean(policy_norms) if policy_norms else None,
        )

    def measure_kl(self, batch: Batch, targets: Targets, signals: Signals) -> Signals:
        """With the KL between the policy that `batch` was collected with and the present one."""
        part = batch.select(rows := _measured(batch))
        before_BT = part.old_logprobs_BT
        if self._before_BT is not None:
            rounded = weighted_mean(
                estimate_kl(before_BT, self._before_BT, "k3"), part.importance_BT
            )
            signals = replace(signals, rounding_kl=max(rounded, HALF_PRECISION_KL))
            before_BT = self._before_BT
        after_BT = self._models.logprobs(part.sequences)
        # A demonstration is taught in place of its prompt's responses, so those are meant to fall.
        taught_b1 = torch.tensor([[group in batch.lessons] for group in part.groups_B.tolist()])
        moved_BT = update_kl(before_BT, after_BT, targets.advantages_BT[rows].where(~taught_b1, -1))
        return replace(signals, update_kl=weighted_mean(moved_BT, part.importance_BT))

    def _mini_batches(self, batch: Batch, epochs: int) -> Iterator[list[int]]:
        """Whole groups. The prompts arrive shuffled, so only later epochs shuffle them again."""
        by_prompt: dict[int, list[int]] = {}
        for row, group in enumerate(batch.groups_B.tolist()):
            by_prompt.setdefault(group, []).append(row)
        groups = list(by_prompt.values())
        size = self._config.actor.mini_batch_size or len(groups)
        for epoch in range(epochs):
            if epoch and size < len(groups):
                key = self._config.seed, batch.draw, epoch
                groups = [groups[g] for g in permutation(len(groups), Stream.MINI_BATCHES, *key)]
            for start in range(0, len(groups), size):
                yield [row for group in groups[start : start + size] for row in group]

    def _gradient(
        self, mini: MiniBatch, lessons: MiniBatch | None, settings: StepSettings
    ) -> Totals:
        def from_scratch() -> Tensor:
            self._drop_gradients()
            if lessons:
                self._gradients.accumulate(lessons, settings)
            return self._gradients.accumulate(mini, settings)

        economize = partial(self._gradients.economize, mini)
        totals = self._retrier.run("computing gradients", from_scratch, economize)
        self._models.layout.group.sum([totals])
        return Totals(*totals.tolist())

    def _drop_gradients(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.drop_gradients()


def _measured(batch: Batch) -> list[int]:
    rows = batch.counted
    count, tokens = len(rows), int(batch.sequences.mask_BT[rows].sum())
    share = min(max(_MEASURED_SHARE, _FEWEST_TOKENS / tokens), _ENOUGH_TOKENS / tokens, 1)
    wanted = max(round(share * count), min(count, 2))
    return [rows[at * count // wanted] for at in range(wanted)]
