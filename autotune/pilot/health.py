"""Judges policies by their responses to held-out prompts."""

import math
from collections.abc import Sequence
from statistics import fmean

from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules.text import FAULTS, is_degenerate
from trainer.interface import Evaluation

Problem = tuple[str, str]
"""A rule's name, and what is wrong in words."""


def problems(policy: Evaluation, start: Evaluation, config: WatchdogConfig) -> list[Problem]:
    """Why a policy is not healthy; nothing if it is."""
    if not policy.finite:
        return [("non_finite", "the model's outputs are not finite")]
    if not math.isfinite(policy.score):
        return [("invalid_reward", "the reward failed on every validation response")]
    found = []
    for measure, fault in FAULTS.items():
        before, now = getattr(start, measure), getattr(policy, measure)
        if before is not None and now is not None and is_degenerate(measure, before, now, config):
            seen = f"the text is {fault} ({measure} went from {before:.2f} to {now:.2f})"
            found.append(("degenerate_text", seen))
    found += regressions(policy, start, "at the start", config.health.sigmas)
    # A low score has little to lose, so no fall from it is ever clear. Far from the starting model
    # the burden of proof is therefore the policy's.
    moved = drift(policy, start)
    if not found and moved > config.health.far_drift and lead(policy.rewards, start.rewards) < 1:
        seen = (
            f"the model moved {moved:.2g} nats a token from the starting one with nothing to show "
            f"for it (validation score went from {start.score:.3g} to {policy.score:.3g})"
        )
        return [("collapse", seen)]
    return found


def drift(policy: Evaluation, start: Evaluation) -> float:
    """Nats a token: the KL on the policy's own text, or what it has lost on fixed text if more."""
    if policy.perplexity and start.perplexity:
        return max(policy.kl, math.log(policy.perplexity / start.perplexity))
    return policy.kl


def regressions(policy: Evaluation, other: Evaluation, when: str, sigmas: float) -> list[Problem]:
    """The scores on which `policy` is clearly worse than `other`."""
    if lead(other.rewards, policy.rewards) > sigmas:
        seen = f"validation score fell from {other.score:.3g} {when} to {policy.score:.3g}"
        return [("score_falling", seen)]
    if lead(other.monitor_rewards or (), policy.monitor_rewards or ()) > sigmas:
        seen = (
            f"the independent score fell from {monitor_score(other):.3g} {when} to "
            f"{monitor_score(policy):.3g}, while the reward went from {other.score:.3g} to "
            f"{policy.score:.3g}"
        )
        return [("reward_hacking", seen)]
    return []


def lead(first: Sequence[float], second: Sequence[float]) -> float:
    """Standard errors by which `first` exceeds `second`, paired by prompt."""
    gaps = [gap for a, b in zip(first, second, strict=False) if math.isfinite(gap := a - b)]
    if len(gaps) < 2:
        return 0.0
    mean = fmean(gaps)
    error = math.hypot(*(gap - mean for gap in gaps)) / math.sqrt(len(gaps) * (len(gaps) - 1))
    return mean / error if error else math.copysign(math.inf, mean) if mean else 0.0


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
