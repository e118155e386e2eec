"""One step's responses, with all that an update needs to know about them. They stay on the host."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.algorithms.statistics import has_signal
from trainer.config import TrainerConfig
from trainer.data.examples import Example
from trainer.interface import TrainingResponse
from trainer.sequences import Sampled, Sequences
from trainer.signals import Signals


class Text(NamedTuple):
    prompt: Example
    response: str
    components: Mapping[str, float]


class Scored(NamedTuple):
    sampled: Sampled
    groups_B: Tensor
    rewards_B: Tensor
    texts: Sequence[Text]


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
    draw: int
    """Keys the random order of the mini-batches, so that another try repeats it."""
    signals: Signals
    """What is known before the update."""
    texts: Sequence[Text]

    def select(self, rows: Sequence[int]) -> "Batch":
        index = torch.tensor(rows, dtype=torch.long)
        tensors = {k: v[index] for k, v in vars(self).items() if isinstance(v, Tensor)}
        texts = [self.texts[row] for row in rows]
        return replace(self, sequences=self.sequences.select(rows), texts=texts, **tensors)  # type: ignore[arg-type]

    def scored(self) -> "Batch":
        """Without the responses whose reward failed, which must never reach the weights."""
        valid_B = self.rewards_B.isfinite()
        return self if valid_B.all() else self.select(valid_B.nonzero()[:, 0].tolist())

    def responses(self, advantages: Sequence[float]) -> Iterator[TrainingResponse]:
        """`advantages` are those of the `scored` responses, if they are known."""
        left = iter(advantages)
        columns = self.rewards_B.tolist(), self.groups_B.tolist(), self.ended_B.tolist()
        for text, reward, group, ended in zip(self.texts, *columns, strict=True):
            valid = math.isfinite(reward)
            yield TrainingResponse(
                prompt=text.prompt.plain,
                response=text.response,
                reward=reward if valid else None,
                components=text.components,
                advantage=next(left, None) if valid else None,
                group=group,
                truncated=not ended,
            )


def refilled(first: Scored, draw: Callable[[], Scored], config: TrainerConfig) -> Scored:
    """DAPO's dynamic sampling, bounded. With no useful group at all, only the KL term acts."""
    wanted, count, kept = config.data.batch_size, 0, []
    kept_texts: list[Text] = []
    for refill in range(config.advantage.max_refills + 1):
        sampled, groups_B, rewards_B, texts = draw() if refill else first
        useful = has_signal(rewards_B, groups_B).nonzero()[: wanted - count, 0]
        if len(useful):
            rows = torch.isin(groups_B, useful).nonzero()[:, 0].tolist()
            groups_B = count + torch.searchsorted(useful, groups_B[rows])
            kept.append((select_sampled(sampled, rows), groups_B, rewards_B[rows]))
            kept_texts += [texts[row] for row in rows]
            count += len(useful)
        if count == wanted:
            break
    if not kept:
        return first
    parts, groups, rewards = zip(*kept, strict=True)
    return Scored(join_sampled(parts), torch.cat(groups), torch.cat(rewards), kept_texts)


def join_sampled(parts: Sequence[Sampled]) -> Sampled:
    """One batch on the host, as wide as its longest response."""
    width = max(int(part.sequences.mask_BT.sum(1).max()) for part in parts)

    def join(tensors_BT: Sequence[Tensor]) -> Tensor:
        return torch.cat([pad(t.cpu(), (0, width - t.shape[1])) for t in tensors_BT])

    sequences = Sequences(
        tuple(prompt for part in parts for prompt in part.sequences.prompts),
        join([part.sequences.responses_BT for part in parts]),
        join([part.sequences.mask_BT for part in parts]),
    )
    entropies = [part.entropy_BT for part in parts if part.entropy_BT is not None]
    return Sampled(
        sequences,
        join([part.logprobs_BT for part in parts]),
        join(entropies) if entropies else None,
        torch.cat([part.ended_B.cpu() for part in parts]),
    )


def select_sampled(sampled: Sampled, rows: Sequence[int]) -> Sampled:
    index = list(rows)
    entropy_BT = None if sampled.entropy_BT is None else sampled.entropy_BT[index]
    return Sampled(
        sampled.sequences.select(rows),
        sampled.logprobs_BT[index],
        entropy_BT,
        sampled.ended_B[index],
    )


def unpadded(sequences: Sequences) -> list[list[int]]:
    """Each response's tokens."""
    rows = zip(sequences.responses_BT.tolist(), sequences.mask_BT.sum(1).tolist(), strict=True)
    return [tokens[:length] for tokens, length in rows]


def distinct_rows(sequences: Sequences, *more: Sequence[Hashable]) -> tuple[list[int], Tensor]:
    """The first row of each kind, and each row's kind. `more` are columns that must match too.

    Short answers often come out alike within a group, and then need only one pass over a model.
    """
    keys = zip(sequences.prompts, map(tuple, unpadded(sequences)), *more, strict=True)
    firsts: dict[Hashable, int] = {}
    first_B = torch.tensor([firsts.setdefault(key, row) for row, key in enumerate(keys)])
    return list(firsts.values()), first_B.unique(return_inverse=True)[1]


def from_tokens(
    prompts: Sequence[tuple[int, ...]], responses: Sequence[Sequence[int]]
) -> Sequences:
    width = max(map(len, responses))
    padded_BT = torch.tensor([[*tokens, *[-1] * (width - len(tokens))] for tokens in responses])
    return Sequences(tuple(prompts), padded_BT.clamp(min=0), padded_BT >= 0)
