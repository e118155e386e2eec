"""Judges policies by their responses to held-out prompts."""

import math
from statistics import fmean

from autotune.pilot import drift, rightness
from autotune.pilot.scores import lead, monitor_score, progress
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.rules.text import FAULTS, is_degenerate
from trainer.interface import Evaluation, filled

Problem = tuple[str, str]
"""A rule's name, and what is wrong in words."""

_NEARLY = 2.0
"""Text is suspect once it has come halfway to being degenerate."""


def problems(
    policy: Evaluation, start: Evaluation, config: WatchdogConfig, *, learned_reward: bool = False
) -> list[Problem]:
    """Why a policy is not healthy; nothing if it is."""
    if not policy.finite:
        return [("non_finite", "the model's outputs are not finite")]
    if not math.isfinite(policy.score):
        return [("invalid_reward", "the reward failed on every validation response")]
    found = _text_problems(policy, start, config, learned_reward)
    found += regressions(policy, start, "at the start", config.health.sigmas)
    if not found:
        found = _drift_problems(policy, start, config, learned_reward)
    return found or _unscored_problems(policy, start, config)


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


def suspect_text(policy: Evaluation, start: Evaluation, config: WatchdogConfig) -> list[str]:
    """The measures by which the text is degenerate, or nearly so."""
    limits = config.detectors
    nearly = {
        "repetition": policy.repetition > start.repetition + limits.repetition / _NEARLY,
        "diversity": policy.diversity < start.diversity * limits.diversity * _NEARLY,
    }
    return [measure for measure, suspect in nearly.items() if suspect]


def is_excused(measure: str, policy: Evaluation, start: Evaluation, learned_reward: bool) -> bool:
    """Whether evidence of rightness outranks what `measure` says of the text."""
    right = rightness.answers_its_prompts(policy)
    checked_gain = not learned_reward and policy.score > start.score
    if measure == "repetition":
        return right and checked_gain
    one_right_answer = policy.distinct_answers == 1
    return right or (checked_gain and (one_right_answer or rightness.still_explores(policy)))


def may_be_a_phase(
    found: list[Problem], policy: Evaluation, start: Evaluation, config: WatchdogConfig
) -> bool:
    """Whether sameness is the only fault. Many runs learn the commonest answer first."""
    repeats = is_degenerate("repetition", start.repetition, policy.repetition, config)
    only_text = all(rule == "degenerate_text" for rule, _ in found)
    return only_text and not repeats and policy.distinct_answers > 1 and policy.score > start.score


def _text_problems(
    policy: Evaluation, start: Evaluation, config: WatchdogConfig, learned_reward: bool
) -> list[Problem]:
    found = []
    for measure, fault in FAULTS.items():
        before, now = getattr(start, measure), getattr(policy, measure)
        degenerate = is_degenerate(measure, before, now, config)
        if degenerate and not is_excused(measure, policy, start, learned_reward):
            seen = f"the text is {fault} ({measure} went from {before:.2f} to {now:.2f})"
            found.append(("degenerate_text", seen))
    guesses = rightness.gives_one_answer(policy) and not rightness.answers_its_prompts(policy)
    if not found and guesses and not rightness.gives_one_answer(start):
        seen = (
            f"the answer is the same whatever the prompt (responses score {policy.score:.3g}, and "
            f"{fmean(filled(policy.swapped_rewards or ())):.3g} when swapped between prompts)"
        )
        return [("degenerate_text", seen)]
    return found


def _drift_problems(
    policy: Evaluation, start: Evaluation, config: WatchdogConfig, learned_reward: bool
) -> list[Problem]:
    # A low score has little to lose, so no fall from it is ever clear. Far from the starting model
    # the burden of proof is therefore the policy's.
    moved = drift.distance(policy, start)
    scores = f"validation score went from {start.score:.3g} to {policy.score:.3g}"
    if moved > config.health.far_drift and progress(policy, start) < 1:
        seen = f"the model moved {moved:.2g} nats a token from the starting one"
        return [("collapse", f"{seen} with nothing to show for it ({scores})")]
    cost = drift.Cost(drift.forgetting(policy, start), policy.kl, fmean(policy.lengths))
    if learned_reward and cost.spent(config) > 1:
        seen = f"the model has over-optimised its learned reward: {cost.in_words(config)}"
        return [(drift.RULE, seen)]
    return []


def _unscored_problems(
    policy: Evaluation, start: Evaluation, config: WatchdogConfig
) -> list[Problem]:
    hidden_fall = lead(start.prompt_scores, policy.prompt_scores) > config.health.sigmas
    if policy.unscored > config.gate.max_invalid or (policy.unscored and hidden_fall):
        seen = f"the reward could not score {policy.unscored:.0%} of the validation responses"
        return [("invalid_reward", seen)]
    return []
