"""A batch's signals. Those of its text hold whatever the length of a response or its tokenizer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import torch

from trainer.algorithms.importance import effective_share, weighted_mean
from trainer.algorithms.kl import estimate_kl
from trainer.episodes.episode import Episode
from trainer.sequences import Sampled
from trainer.signals import Signals
from trainer.step.batch import Attempts, Batch

_WORD = re.compile(r"\w+|[^\w\s]")
_SHORTEST_LOOP_TOKENS = 6
_NEIGHBOURS = 4


def reward_signals(groups: Sequence[Attempts]) -> Signals:
    episodes = [one for group in groups for one in group.episodes]
    rewards_B = torch.tensor([one.reward for one in episodes])
    valid = rewards_B[rewards_B.isfinite()].double()
    components: dict[str, list[float]] = {}
    for episode in episodes:
        for name, value in episode.components.items():
            components.setdefault(name, []).append(value)
    signals = Signals(
        step=0,
        invalid_rewards=1 - len(valid) / len(episodes),
        response_tokens=fmean(len(one.tokens) for one in episodes),
        truncated=fmean(not one.ended for one in episodes),
        named={f"reward/{name}": fmean(values) for name, values in components.items()},
    )
    if episodes[0].messages:
        signals = _with_turns(signals, episodes)
    if not len(valid):
        return signals
    idle = fmean(not group.has_signal for group in groups)
    return replace(
        signals,
        reward=float(valid.mean()),
        reward_variance=float(valid.var(correction=0)),
        reward_min=float(valid.min()),
        reward_max=float(valid.max()),
        no_signal_groups=idle if len(groups) < len(episodes) else None,
    )


def _with_turns(signals: Signals, episodes: Sequence[Episode]) -> Signals:
    turns = [turn for one in episodes for turn in one.turns]
    pairs = [pair for one in episodes for pair in pairwise(one.turns)]
    # A turn that calls nothing is one action too, if an environment steps on it.
    actions = sum(max(turn.calls, turn.steps) for turn in turns)
    return replace(
        signals,
        turns=len(turns) / len(episodes),
        tool_calls=sum(turn.calls for turn in turns) / len(episodes),
        tool_errors=sum(turn.errors for turn in turns) / max(actions, 1),
        void_turns=fmean(turn.void for turn in turns),
        repeated_turns=sum(one.text == other.text for one, other in pairs) / len(turns),
        turn_limit=fmean(one.out_of_turns for one in episodes),
    )


def policy_signals(batch: Batch, sampled: Sampled, engine: str, kl: float | None) -> Signals:
    """The batch's signals, with what its log-probabilities show."""
    rows = batch.counted
    part = batch.select(rows)
    old_BT, weights_BT = part.old_logprobs_BT, part.importance_BT
    mask_BT, reference_BT = part.sequences.mask_BT, part.reference_logprobs_BT
    # On stored tokens the plain difference runs negative, which would read as a fault.
    kl_BT = estimate_kl(old_BT, reference_BT, "k3" if engine == "replay" else "k1")
    entropy = weighted_mean(-old_BT, weights_BT)
    if sampled.entropy_BT is not None:
        entropy = weighted_mean(sampled.entropy_BT, batch.importance_BT)
    gap_BT = estimate_kl(sampled.logprobs_BT[rows], old_BT, "k3") if engine == "vllm" else None
    return replace(
        batch.signals,
        kl=weighted_mean(kl_BT, weights_BT) if kl is None else kl,
        kl_variance=float(((kl_BT * weights_BT).sum(1) / mask_BT.sum(1)).var(correction=0)),
        entropy=entropy,
        effective_sample_size=None if engine == "native" else effective_share(weights_BT[mask_BT]),
        engine_kl=None if gap_BT is None else float(gap_BT[mask_BT].mean()),
    )


def repetition(episodes: Sequence[Episode]) -> float:
    """The mean share of a turn's n-grams that occur earlier in the same turn."""
    return fmean(_repeated_share(turn.tokens) for one in episodes for turn in one.turns)


def _repeated_share(tokens: Sequence[int]) -> float:
    if len(tokens) < _SHORTEST_LOOP_TOKENS:
        return 0.0  # "111" is an answer, not a loop.
    # Sound text repeats more short phrases the longer it is, so n grows with the length.
    n = min(max(len(tokens) // 8, 2), 8)
    grams = list(zip(*(tokens[start:] for start in range(n)), strict=False))
    return 1 - len(set(grams)) / len(grams)


def diversity(episodes: Sequence[Episode]) -> float | None:
    """The mean Jaccard distance between the words of responses to different prompts.

    A model that is sure of a different answer to each prompt scores near 1, though its entropy is
    0. Blank responses are all alike. `None` where there is only one prompt.
    """
    texts = {one.prompt.tokens: " ".join(turn.text for turn in one.turns) for one in episodes}
    words = [set(_WORD.findall(text.lower())) for text in texts.values()]
    distances = [
        _distance(own, other)
        for index, own in enumerate(words)
        for other in words[index + 1 : index + 1 + _NEIGHBOURS]
    ]
    return fmean(distances) if distances else None


def _distance(first: set[str], second: set[str]) -> float:
    either = len(first | second)
    return 1 - len(first & second) / either if either else 0.0
