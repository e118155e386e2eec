"""Stored responses in place of sampled ones."""

import math
from collections.abc import Sequence

from trainer.data.examples import Prompt
from trainer.episodes.episode import Episode, Turn
from trainer.inputs.setup import Setup
from trainer.interface import Notice


def replay(prompt: Prompt, setup: Setup) -> list[Episode]:
    """Every stored response. One that was stored without a score has yet to get its reward."""
    texts = setup.decode([response.tokens for response in prompt.stored])
    episodes = []
    for stored, text in zip(prompt.stored, texts, strict=True):
        logprobs = stored.logprobs or [math.nan] * len(stored.tokens)
        turn = Turn(stored.tokens, logprobs, None, stored.ended, text)
        reward = math.nan if stored.score is None else stored.score
        episodes.append(Episode(prompt, [turn], reward=reward))
    return episodes


def replay_notices(prompts: Sequence[Prompt]) -> list[Notice]:
    stored = [response for prompt in prompts for response in prompt.stored]
    missing = sum(response.logprobs is None for response in stored)
    message = (
        f"{missing} of {len(stored)} stored responses have no log-probabilities. The reference "
        "model stands in for the policy that wrote them, so their weights are approximate."
    )
    return [Notice("approximate_weights", message)] if missing else []
