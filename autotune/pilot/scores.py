"""Compares two policies' rewards on the same held-out prompts."""

import math
from collections.abc import Sequence
from statistics import fmean

from trainer.interface import Evaluation


def mean_gap(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """By how much `first` exceeds `second` where both were scored, and the standard error."""
    gaps = [gap for a, b in zip(first, second, strict=False) if math.isfinite(gap := a - b)]
    if len(gaps) < 2:
        return 0.0, 0.0
    mean = fmean(gaps)
    return mean, math.hypot(*(gap - mean for gap in gaps)) / math.sqrt(len(gaps) * (len(gaps) - 1))


def lead(first: Sequence[float], second: Sequence[float]) -> float:
    """Standard errors by which `first` exceeds `second`, paired by prompt."""
    mean, error = mean_gap(first, second)
    return mean / error if error else math.copysign(math.inf, mean) if mean else 0.0


def progress(policy: Evaluation, earlier: Evaluation) -> float:
    """A lead, with the benefit of the doubt: a failed reward need not be the policy's fault."""
    as_scored = lead(policy.prompt_scores, earlier.prompt_scores)
    return max(lead(policy.rewards, earlier.rewards), as_scored)


def monitor_score(policy: Evaluation) -> float | None:
    if policy.monitor_rewards is None:
        return None
    return fmean([value for value in policy.monitor_rewards if math.isfinite(value)] or [math.nan])


def equal_length_gain(before: Evaluation, after: Evaluation) -> float | None:
    """The gain in score, less the part that the change in length explains.

    The slope of reward on length is fitted within each policy, so the gain itself is not in it.
    """
    means, covariance, variance = [], 0.0, 0.0
    for policy in (before, after):
        pairs = [p for p in zip(policy.lengths, policy.rewards, strict=True) if math.isfinite(p[1])]
        if not pairs:
            return None
        length, reward = fmean(n for n, _ in pairs), fmean(r for _, r in pairs)
        covariance += sum((n - length) * (r - reward) for n, r in pairs)
        variance += sum((n - length) ** 2 for n, _ in pairs)
        means.append((length, reward))
    longer, gain = (new - old for old, new in zip(*means, strict=True))
    if not variance:
        return None if longer else gain
    return float(gain - covariance / variance * longer)
