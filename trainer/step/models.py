"""The models of one run, and the passes without gradients that the workers divide."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from trainer.algorithms.registry import algorithm_named
from trainer.config import TrainerConfig
from trainer.data.hub import locate_model
from trainer.episodes.episode import Episode, joined
from trainer.errors import InputError
from trainer.inputs.setup import Setup
from trainer.models.adapter import with_adapter
from trainer.models.batches import micro_batches
from trainer.models.critic import Critic, ValueHead
from trainer.models.loading import load_tokenizer
from trainer.models.policy import Policy
from trainer.parallel.layout import WeightLayout
from trainer.rollout.engine import RolloutEngine
from trainer.sequences import Sampled, Sequences
from trainer.step.batch import distinct_rows
from trainer.step.out_of_memory import Limit, Retrier


class Models:
    """Each pass takes the whole batch and returns the whole result, on the host."""

    def __init__(
        self, config: TrainerConfig, setup: Setup, layout: WeightLayout, retrier: Retrier
    ) -> None:
        self.layout = layout
        self._retrier = retrier
        self._temperature = config.rollout.temperature
        self.policy = Policy(
            config.model,
            setup.model_path,
            seed=config.seed,
            stop_tokens=setup.stop_tokens,
            sharded=layout.sharded,
        )
        self.policy.rehearse_saving(setup.tokenizer)
        for module in (self.policy.backbone, self.policy.reference):
            layout.place(module, module.layers, module.placement.dtype)
        self.critic: Critic | None = None
        self.value_head: ValueHead | None = None
        needs_critic = algorithm_named(config.algorithm).needs_critic
        if needs_critic and config.critic.shared:
            self.value_head = ValueHead(self.policy.head.hidden_size).to(self.policy.device)
        elif needs_critic:
            path = _critic_folder(config, setup)
            self.critic = Critic(
                with_adapter(config.model), path, seed=config.seed, sharded=layout.sharded
            )
            backbone = self.critic.backbone
            layout.place(self.critic, backbone.layers, backbone.placement.dtype)
        self.engine = RolloutEngine(config, setup, self.policy, layout, retrier)
        self._micro_batch = Limit(self.policy.max_tokens)

    def critic_parameters(self) -> dict[str, nn.Parameter]:
        module = self.critic or self.value_head
        named = module.named_parameters() if module else ()
        # Checkpoints know the critic's backbone as `network`.
        return {name.replace("backbone.", "network.", 1): p for name, p in named if p.requires_grad}

    def sampled(self, episodes: Sequence[Episode]) -> Sampled:
        """The episodes as one batch, with our own log-probabilities if the engine has none."""
        sampled = joined(episodes)
        if self.engine.reports_logprobs:
            return sampled
        return replace(sampled, logprobs_BT=self.logprobs(sampled.sequences))

    def logprobs(self, sequences: Sequences, reference: bool = False) -> Tensor:
        def own_logprobs(own: Sequences) -> Tensor:
            return self.policy.logprobs(own, self._temperature, reference).cpu()[own.mask_BT]

        module = self.policy.reference if reference else self.policy.backbone
        return self._divided("scoring tokens", module, sequences, own_logprobs)

    def exact_kl(self, sequences: Sequences) -> float:
        """Mean reference KL. Tokens that were not drawn freely give no fair estimate of it."""
        own_kl = partial(self.policy.exact_kl, temperature=self._temperature)
        with self.layout.whole(self.policy.reference):
            kl_BT = self._divided("measuring KL", self.policy.backbone, sequences, own_kl)
        return float(kl_BT[sequences.mask_BT].mean())

    @torch.no_grad()
    def values(self, sequences: Sequences) -> Tensor:
        module, head = self.critic or self.policy.backbone, self.value_head or nn.Identity()

        def own_values(own: Sequences) -> Tensor:
            batches = micro_batches(own, self.policy.max_tokens)
            return torch.cat([head(module(own.select(rows))) for rows in batches])

        return self._divided("estimating values", module, sequences, own_values)

    def _divided(
        self,
        doing: str,
        module: nn.Module,
        sequences: Sequences,
        per_token: Callable[[Sequences], Tensor],
    ) -> Tensor:
        group = self.layout.group
        firsts, kinds_B = distinct_rows(sequences)
        own = sequences.select(group.share(firsts))
        parts = []
        with self.layout.whole(module):
            if len(own):
                work = partial(per_token, own)
                parts = [self._retrier.run(doing, work, partial(self.halve_budget, own)).cpu()]
        results_N, mask_BT = torch.cat(group.gather(parts)), sequences.mask_BT[firsts]
        return torch.zeros(mask_BT.shape).masked_scatter_(mask_BT, results_N)[kinds_B]

    def halve_budget(self, sequences: Sequences) -> str | None:
        """Halve the micro-batches that these rows make. `None` once each goes alone."""
        if self.policy.sampler.release():
            self.policy.sampler.reserved_bytes = math.inf
            return "the sampler's cache freed after each call"
        row_tokens = sequences.lengths
        in_use = min(self.policy.max_tokens, len(row_tokens) * max(row_tokens))
        if len(row_tokens) == 1 or in_use < 2 * min(row_tokens):
            return None
        self.policy.max_tokens = self._micro_batch.lower(in_use // 2)
        return f"`model.max_tokens` at {self.policy.max_tokens}"

    def relax_budget(self) -> None:
        """Once a step, so that micro-batches that were halved can grow back."""
        if self._micro_batch.value < self._micro_batch.relax():
            self.policy.max_tokens = int(self._micro_batch.value)

    def enable_gradient_checkpointing(self) -> None:
        for owner in (self.policy, self.critic):
            if owner is not None:
                owner.backbone.enable_gradient_checkpointing()

    def policy_is_finite(self) -> bool:
        weights = map(self.layout.local, self.policy.named_parameters().values())
        finite = bool(torch.stack([weight.sum() for weight in weights]).isfinite().all())
        return all(self.layout.group.gather([finite]))

    def policy_checksum(self) -> tuple[int, ...]:
        return self._checksum(self.policy.named_parameters().values())

    def reference_checksum(self) -> tuple[int, ...]:
        return self._checksum(self.policy.reference.parameters())

    def _checksum(self, weights: Iterable[Tensor]) -> tuple[int, ...]:
        """Sums of the weights' bits, which unlike sums of floats do not depend on the threads."""
        local = map(self.layout.local, weights)
        bits = [w.view(getattr(torch, f"int{8 * w.element_size()}")) for w in local]
        sums = torch.stack([own.sum(dtype=own.dtype).long() for own in bits]).tolist()
        return tuple(self.layout.group.gather(sums) if self.layout.sharded else sums)


def _critic_folder(config: TrainerConfig, setup: Setup) -> str:
    """The critic reads the policy's token ids, so they must mean the same to it."""
    if config.critic.path is None:
        return setup.model_path
    folder = locate_model(config.critic.path, "critic.path")
    if any(folder.glob("tokenizer*")):
        own = load_tokenizer(str(folder)).get_vocab()
        if not own.items() >= setup.tokenizer.get_vocab().items():
            raise InputError(
                f"critic.path: {config.critic.path} has another tokenizer than the policy. Use a "
                "model of the policy's family, or unset it to start the critic from the policy."
            )
    return str(folder)
