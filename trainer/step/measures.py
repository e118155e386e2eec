"""A batch's signals. Those of its text hold whatever the length of a response or its tokenizer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from trainer.algorithms.importance import effective_share, weighted_mean
from trainer.algorithms.kl import estimate_kl
from trainer.algorithms.statistics import has_signal
from trainer.sequences import Sampled, Tokens
from trainer.signals import Signals
from trainer.step.batch import Batch, Scored

_WORD = re.compile(r"\w+|[^\w\s]")
_SHORTEST_LOOP_TOKENS = 6
_NEIGHBOURS = 4


def reward_signals(batch: Scored) -> Signals:
    responses = len(batch.rewards_B)
    valid = batch.rewards_B[batch.rewards_B.isfinite()].double()
    components: dict[str, list[float]] = {}
    for text in batch.texts:
        for name, value in text.components.items():
            components.setdefault(name, []).append(value)
    signals = Signals(
        step=0,
        invalid_rewards=1 - len(valid) / responses,
        response_tokens=int(batch.sampled.sequences.mask_BT.sum()) / responses,
        truncated=1 - int(batch.sampled.ended_B.sum()) / responses,
        named={f"reward/{name}": fmean(values) for name, values in components.items()},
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


def policy_signals(batch: Batch, sampled: Sampled, engine: str) -> Signals:
    """The batch's signals, with what its log-probabilities show."""
    old_BT, weights_BT = batch.old_logprobs_BT, batch.importance_BT
    mask_BT, reference_BT = batch.sequences.mask_BT, batch.reference_logprobs_BT
    # On stored tokens the plain difference runs negative, which would read as a fault.
    kl_BT = estimate_kl(old_BT, reference_BT, "k3" if engine == "replay" else "k1")
    entropy_BT = -old_BT if sampled.entropy_BT is None else sampled.entropy_BT
    gap_BT = estimate_kl(sampled.logprobs_BT, old_BT, "k3") if engine == "vllm" else None
    return replace(
        batch.signals,
        kl=weighted_mean(kl_BT, weights_BT),
        kl_variance=float(((kl_BT * weights_BT).sum(1) / mask_BT.sum(1)).var(correction=0)),
        entropy=weighted_mean(entropy_BT, weights_BT),
        effective_sample_size=None if engine == "native" else effective_share(weights_BT[mask_BT]),
        engine_kl=None if gap_BT is None else float(gap_BT[mask_BT].mean()),
    )


def repetition(responses: Sequence[Sequence[int]]) -> float:
    """The mean share of a response's n-grams that occur earlier in the same response."""
    return fmean(map(_repeated_share, responses))


def _repeated_share(tokens: Sequence[int]) -> float:
    if len(tokens) < _SHORTEST_LOOP_TOKENS:
        return 0.0  # "111" is an answer, not a loop.
    # Sound text repeats more short phrases the longer it is, so n grows with the length.
    n = min(max(len(tokens) // 8, 2), 8)
    grams = list(zip(*(tokens[start:] for start in range(n)), strict=False))
    return 1 - len(set(grams)) / len(grams)


def diversity(prompts: Sequence[Tokens], texts: Sequence[str]) -> float | None:
    """The mean Jaccard distance between the words of responses to different prompts.

    A model that is sure of a different answer to each prompt scores near 1, though its entropy is
    0. Blank responses are all alike. `None` where there is only one prompt.
    """
    words = [set(_WORD.findall(t.lower())) for t in dict(zip(prompts, texts, strict=True)).values()]
    distances = [
        _distance(own, other)
        for index, own in enumerate(words)
        for other in words[index + 1 : index + 1 + _NEIGHBOURS]
    ]
    return fmean(distances) if distances else None


def _distance(first: set[str], second: set[str]) -> float:
    either = len(first | second)
    return 1 - len(first & second) / either if either else 0.0
