"""The first half of a step: draw responses, score them and measure them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainer.algorithms.advantages import has_signal
from trainer.algorithms.importance import effective_share, truncated_weights, weighted_mean
from trainer.algorithms.kl import estimate_kl
from trainer.config import TrainerConfig
from trainer.data.examples import Prompt
from trainer.inputs.setup import Setup
from trainer.rollout.replay import replay
from trainer.sequences import Sampled
from trainer.signals import Signals
from trainer.state.position import Position, Stream, next_batch, uniforms
from trainer.step.batch import Rollouts, join_sampled, select_sampled, unpadded
from trainer.step.models import Networks
from trainer.step.score import Scoring
from trainer.step.text_measures import diversity, repetition


@dataclass(frozen=True)
class _Scored:
    sampled: Sampled
    groups_B: Tensor
    rewards_B: Tensor


class Collector:
    def __init__(
        self, config: TrainerConfig, setup: Setup, networks: Networks, scoring: Scoring
    ) -> None:
        self.position = Position()
        self._config = config
        self._setup = setup
        self._networks = networks
        self._scoring = scoring

    def collect(self) -> Rollouts:
        # The signals describe an unfiltered batch: filtering would pull the reward towards 0.5.
        batch, signals = self._draw()
        if self._config.advantage.filter_groups:
            batch = self._refilled(batch)
        return self._with_logprobs(batch, signals)

    def _draw(self) -> tuple[_Scored, Signals]:
        config, train = self._config, self._setup.train
        size = config.data.batch_size
        numbers, self.position = next_batch(self.position, len(train), size, config.seed)
        prompts = [train[number] for number in numbers]
        known: Sequence[float | None]
        if config.rollout.engine == "replay":
            stored = replay(prompts)
            sampled, groups, known = stored.sampled, stored.groups, stored.scores
        else:
            groups = [group for group in range(size) for _ in range(config.rollout.n)]
            shape = len(groups), config.rollout.max_response_tokens
            uniforms_BT = uniforms(*shape, Stream.SAMPLING, config.seed, self.position.draws)
            sampled = self._networks.sample([prompts[g].tokens for g in groups], uniforms_BT)
            known = [None] * len(groups)
        responses = unpadded(sampled.sequences)
        texts = self._setup.decode(responses)
        rewards = self._rewards([prompts[group] for group in groups], texts, known)
        batch = _Scored(sampled, torch.tensor(groups), torch.tensor(rewards))
        signals = _reward_signals(batch)
        if config.rollout.engine != "replay":  # Stored text says nothing about the policy.
            signals = replace(
                signals,
                repetition=repetition(responses[:: config.rollout.n]),
                diversity=diversity([p.tokens for p in prompts], texts[:: config.rollout.n]),
            )
        return batch, signals

    def _rewards(
        self, prompts: Sequence[Prompt], texts: Sequence[str], known: Sequence[float | None]
    ) -> list[float]:
        rows = [row for row, value in enumerate(known) if value is None]
        asked = [prompts[row] for row in rows], [texts[row] for row in rows]
        fresh = iter(self._scoring(self._setup.reward, *asked))
        return [next(fresh) if value is None else float(value) for value in known]

    def _refilled(self, first: _Scored) -> _Scored:
        """DAPO's dynamic sampling, bounded. With no useful group at all, only the KL term acts."""
        wanted = self._config.data.batch_size
        kept: list[_Scored] = []
        count = 0
        for refill in range(self._config.advantage.max_refills + 1):
            batch = self._draw()[0] if refill else first
            useful = has_signal(batch.rewards_B, batch.groups_B).nonzero()[: wanted - count, 0]
            if len(useful):
                rows = torch.isin(batch.groups_B, useful).nonzero()[:, 0].tolist()
                groups_B = count + torch.searchsorted(useful, batch.groups_B[rows])
                sampled = select_sampled(batch.sampled, rows)
                kept.append(_Scored(sampled, groups_B, batch.rewards_B[rows]))
                count += len(useful)
            if count == wanted:
                break
        if not kept:
            return first
        return _Scored(
            join_sampled([part.sampled for part in kept]),
            torch.cat([part.groups_B for part in kept]),
            torch.cat([part.rewards_B for part in kept]),
        )

    def _with_logprobs(self, batch: _Scored, signals: Signals) -> Rollouts:
        sampled, sequences = batch.sampled, batch.sampled.sequences
        engine, mask_BT = self._config.rollout.engine, sequences.mask_BT
        reference_BT = self._networks.logprobs(sequences, reference=True)
        old_BT, importance_BT = sampled.logprobs_BT, mask_BT.float()
        if engine != "native":
            behaviour_BT = torch.where(old_BT.isnan(), reference_BT, old_BT)
            old_BT = self._networks.logprobs(sequences)
            cap = self._config.rollout.importance_cap
            importance_BT = truncated_weights(old_BT, behaviour_BT, cap) * mask_BT
            gap_N = estimate_kl(behaviour_BT, old_BT, "k3")[mask_BT]
            signals = replace(
                signals,
                effective_sample_size=effective_share(importance_BT[mask_BT]),
                engine_kl=float(gap_N.mean()) if engine == "vllm" else None,
            )
        # On stored tokens the plain difference runs negative, which would read as a fault.
        kl_BT = estimate_kl(old_BT, reference_BT, "k3" if engine == "replay" else "k1")
        kl_B = (kl_BT * importance_BT).sum(1) / mask_BT.sum(1)
        entropy_BT = -old_BT if sampled.entropy_BT is None else sampled.entropy_BT
        signals = replace(
            signals,
            kl=weighted_mean(kl_BT, importance_BT),
            kl_variance=float(kl_B.var(correction=0)),
            entropy=weighted_mean(entropy_BT, importance_BT),
        )
        return Rollouts(
            sequences,
            batch.groups_B,
            batch.rewards_B,
            sampled.ended_B,
            old_BT,
            reference_BT,
            importance_BT,
            self.position.draws,
            signals,
        )


def _reward_signals(batch: _Scored) -> Signals:
    responses = len(batch.rewards_B)
    valid = batch.rewards_B[batch.rewards_B.isfinite()].double()
    signals = Signals(
        step=0,
        invalid_rewards=1 - len(valid) / responses,
        response_tokens=int(batch.sampled.sequences.mask_BT.sum()) / responses,
        truncated=1 - int(batch.sampled.ended_B.sum()) / responses,
    )
    if not len(valid):
        return signals
    useful = has_signal(batch.rewards_B, batch.groups_B)
    return replace(
        signals,
        reward=float(valid.mean()),
        reward_variance=float(valid.var(correction=0)),
        reward_min=float(valid.min()),
        reward_max=float(valid.max()),
        no_signal_groups=1 - int(useful.sum()) / len(useful) if len(useful) < responses else None,
    )
