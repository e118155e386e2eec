"""One step's responses, with all that an update needs to know about them. They stay on the host."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.config import TrainerConfig
from trainer.episodes.episode import Episode
from trainer.interface import TrainingResponse
from trainer.sequences import Sequences, unpadded
from trainer.signals import Signals

_ROUNDING = 1e-6
_ONE_IN = 8


class Attempts(NamedTuple):
    """A group: the responses to one prompt."""

    episodes: Sequence[Episode]
    demonstration: Episode | None = None

    @property
    def lesson(self) -> Episode | None:
        """The demonstration, if every response falls short of it."""
        bar = self.demonstration.reward - _ROUNDING if self.demonstration else math.nan
        matched = math.isnan(bar) or any(one.reward >= bar for one in self.episodes)
        return None if matched else self.demonstration

    @property
    def has_signal(self) -> bool:
        """Equal rewards teach GRPO nothing."""
        rewards = {np.float32(one.reward) for one in self.episodes if math.isfinite(one.reward)}
        return len(rewards) > 1 or self.lesson is not None


class Targets(NamedTuple):
    advantages_BT: Tensor
    values_BT: Tensor
    """Zero without a critic, as are the returns."""
    returns_BT: Tensor


@dataclass(frozen=True)
class Batch:
    sequences: Sequences
    groups_B: Tensor
    """The number of each response's prompt. The responses to one prompt are neighbours."""
    rewards_B: Tensor
    """Raw; NaN where the reward failed."""
    ended_B: Tensor
    old_logprobs_BT: Tensor
    """Under the policy as it was before this step."""
    reference_logprobs_BT: Tensor
    importance_BT: Tensor
    """1 for a token that the policy drew itself, and 0 on padding."""
    counts_B: Tensor
    """How many responses each stands for. No model reads one that stands for none."""
    draw: int
    """Keys the random order of the mini-batches, so that another try repeats it."""
    signals: Signals
    """What is known before the update."""
    episodes: Sequence[Episode]
    lessons: Mapping[int, Episode]
    """The demonstrations to teach, under the numbers of their prompts."""

    def select(self, rows: Sequence[int]) -> "Batch":
        index = torch.tensor(rows, dtype=torch.long)
        tensors = {k: v[index] for k, v in vars(self).items() if isinstance(v, Tensor)}
        episodes = [self.episodes[row] for row in rows]
        return replace(self, sequences=self.sequences.select(rows), episodes=episodes, **tensors)  # type: ignore[arg-type]

    @property
    def counted(self) -> list[int]:
        """Each row as often as it counts, so that a plain mean over them estimates the batch's."""
        return list(torch.repeat_interleave(self.counts_B).tolist())

    def scored(self) -> "Batch":
        """Without the responses whose reward failed, which must never reach the weights."""
        valid_B = self.rewards_B.isfinite()
        return self if valid_B.all() else self.select(valid_B.nonzero()[:, 0].tolist())

    def responses(self, advantages: Sequence[float]) -> Iterator[TrainingResponse]:
        """`advantages` are those of the `scored` responses, if they are known."""
        left = iter(advantages)
        columns = self.episodes, self.rewards_B.tolist(), self.groups_B.tolist()
        for episode, reward, group in zip(*columns, strict=True):
            valid = math.isfinite(reward)
            yield TrainingResponse(
                prompt=episode.prompt.plain,
                response=episode.text,
                reward=reward if valid else None,
                components=episode.components,
                advantage=next(left, None) if valid else None,
                group=group,
                truncated=not episode.ended,
                messages=episode.conversation,
            )


def refilled(
    first: list[Attempts], draw: Callable[[], list[Attempts]], config: TrainerConfig
) -> list[Attempts]:
    """DAPO's dynamic sampling, bounded. With no useful group at all, only the KL term acts."""
    kept: list[Attempts] = []
    for refill in range(config.advantage.max_refills + 1):
        kept += [group for group in (draw() if refill else first) if group.has_signal]
        if len(kept) >= config.data.batch_size:
            break
    return kept[: config.data.batch_size] or first


def thinned(returns_B: Tensor, groups_B: Tensor, draw: int) -> Tensor:
    """`counts_B`, with one group standing for each few whose returns are all equal.

    Those have no advantage, and matter only to the KL and entropy terms and to the signals. Each
    takes its turn, so that all of these stay unbiased.
    """
    groups = returns_B.split(torch.bincount(groups_B).tolist())
    equal = [at for at, own in enumerate(groups) if len(own) > 1 and (own == own[0]).all()]
    counts_G = torch.ones(len(groups), dtype=torch.long)
    for start in range(0, len(equal), _ONE_IN):
        few = equal[start : start + _ONE_IN]
        counts_G[few] = 0
        counts_G[few[draw % len(few)]] = len(few)
    return counts_G[groups_B]


def distinct_rows(sequences: Sequences, *more: Sequence[Hashable]) -> tuple[list[int], Tensor]:
    """The first row of each kind, and each row's kind. `more` are columns that must match too.

    Short answers often come out alike within a group, and then need only one pass over a model.
    """
    more += (sequences.observations,) if sequences.observations else ()
    keys = zip(sequences.prompts, map(tuple, unpadded(sequences)), *more, strict=True)
    firsts: dict[Hashable, int] = {}
    first_B = torch.tensor([firsts.setdefault(key, row) for row, key in enumerate(keys)])
    return list(firsts.values()), first_B.unique(return_inverse=True)[1]
