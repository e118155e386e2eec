"""Stored responses in place of sampled ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from trainer.data.examples import Prompt
from trainer.interface import Notice
from trainer.sequences import Sampled
from trainer.step.batch import from_tokens


@dataclass(frozen=True)
class Replayed:
    sampled: Sampled
    """Its log-probabilities are NaN for a response that was stored without them."""
    groups: list[int]
    scores: list[float | None]


def replay(prompts: Sequence[Prompt]) -> Replayed:
    """Every stored response of each prompt."""
    groups = [group for group, prompt in enumerate(prompts) for _ in prompt.stored]
    stored = [response for prompt in prompts for response in prompt.stored]
    sequences = from_tokens([prompts[g].tokens for g in groups], [r.tokens for r in stored])
    logprobs = [p for r in stored for p in r.logprobs or (math.nan,) * len(r.tokens)]
    mask_BT = sequences.mask_BT
    logprobs_BT = torch.zeros(mask_BT.shape).masked_scatter(mask_BT, torch.tensor(logprobs))
    ended_B = torch.tensor([response.ended for response in stored])
    sampled = Sampled(sequences, logprobs_BT, None, ended_B)
    return Replayed(sampled, groups, [response.score for response in stored])


def replay_notices(prompts: Sequence[Prompt]) -> list[Notice]:
    stored = [response for prompt in prompts for response in prompt.stored]
    missing = sum(response.logprobs is None for response in stored)
    message = (
        f"{missing} of {len(stored)} stored responses have no log-probabilities. The reference "
        "model stands in for the policy that wrote them, so their weights are approximate."
    )
    return [Notice("approximate_weights", message)] if missing else []
