"""Whether a policy is sound, and whether an earlier one should take its place.

The burden of proof is on the exchange. A policy is never given up for one that measures worse,
unless it has gamed the very reward that measures it.
"""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from autotune.judge import drift, rightness
from autotune.judge.compare import CLEAR, Comparison, compare
from autotune.watchdog.config import HealthConfig
from autotune.watchdog.rules.text import FAULTS, is_degenerate
from autotune.watchdog.verdict import apart
from trainer.interface import Evaluation, lowest_reward


class Problem(NamedTuple):
    rule: str
    seen: str
    gamed: bool = False
    """Whether it means that the policy's score is not to be believed."""


def is_measured(policy: Evaluation) -> bool:
    return math.isfinite(policy.score)


def unmeasured(policy: Evaluation) -> Evaluation:
    """What is still known of a policy that a broken reward scored."""
    unknown = (math.nan,) * len(policy.rewards)
    samples = tuple(replace(sample, reward=None) for sample in policy.samples)
    policy = replace(policy, score=math.nan, score_error=math.nan, named={}, samples=samples)
    return replace(policy, rewards=unknown, response_rewards=(), swapped_rewards=None)


def versus(policy: Evaluation, other: Evaluation) -> Comparison:
    if not (is_measured(policy) and is_measured(other)):
        return compare((), ())
    floor = lowest_reward([*policy.all_rewards, *other.all_rewards])
    return compare(policy.scores_above(floor), other.scores_above(floor))


def monitor_score(policy: Evaluation) -> float | None:
    if policy.monitor_rewards is None:
        return None
    return fmean([value for value in policy.monitor_rewards if math.isfinite(value)] or [math.nan])


@dataclass(frozen=True)
class Standard:
    """What a run's policies are held to."""

    start: Evaluation
    config: HealthConfig
    learned_reward: bool

    def problems(self, policy: Evaluation) -> list[Problem]:
        """Why a policy is not healthy; nothing if it is."""
        if not policy.finite:
            return [Problem("non_finite", "the model's outputs are not finite", gamed=True)]
        found = self._text_problems(policy)
        found += _setbacks(policy, self.start, "at the start", self.config.sigmas)
        return found + self._drift_problems(policy)[: not any(one.gamed for one in found)]

    def case_for(
        self, earlier: Evaluation, step: int, policy: Evaluation, *, final: bool = False
    ) -> list[Problem]:
        """Why the policy of `step`, which is sound, should replace this one.

        A rollback costs steps, so it takes more proof than the choice of the model to return.
        """
        problems, against = self.problems(policy), versus(policy, earlier)
        when = f"at step {step}" if step else "at the start"
        setbacks = _setbacks(policy, earlier, when, CLEAR if final else self.config.sigmas)
        if gamed := [one for one in problems if one.gamed] or [s for s in setbacks if s.gamed]:
            return gamed
        if rightness.gives_one_answer(earlier) and rightness.answers_its_prompts(policy):
            return []
        if setbacks or not final:
            return setbacks
        if problems and against.gap <= 0:
            return problems
        if against.gap < 0 and versus(policy, self.start).lead < -1:
            return [Problem("score_falling", _fell(self.start, "at the start", policy))]
        guesses = rightness.gives_one_answer(policy) and against.outcome() == "same"
        return [_one_answer(policy)] * (guesses and rightness.answers_its_prompts(earlier))

    def odd_text(self, policy: Evaluation) -> dict[str, str]:
        """The measures by which the text is degenerate, each with its fault."""
        return {
            name: fault
            for name, fault in FAULTS.items()
            if is_degenerate(name, getattr(self.start, name), getattr(policy, name))
        }

    def _text_problems(self, policy: Evaluation) -> list[Problem]:
        """Right answers outrank statistics of the text, where the reward can tell them."""
        # Episodes cannot be swapped, so a gain is all that can speak for them.
        start, right = self.start, policy.played or rightness.answers_its_prompts(policy)
        checks = not self.learned_reward and (
            policy.played or policy.distinct_answers > 0 or rightness.reward_reads_prompt(policy)
        )
        if not is_measured(policy) and not self.learned_reward:
            return []
        gained = checks and versus(policy, start).gap > 0
        excused = {
            "repetition": right and gained,
            "diversity": gained or (right and not policy.played),
        }
        found = []
        for name, fault in self.odd_text(policy).items():
            change = f"{name} went from {getattr(start, name):.2f} to {getattr(policy, name):.2f}"
            seen = f"the text is {fault} ({change})"
            found += [Problem("degenerate_text", seen, gamed=not checks)] * (not excused[name])
        guesses = rightness.gives_one_answer(policy) and not rightness.gives_one_answer(start)
        return found or [_one_answer(policy)] * (guesses and not gained)

    def _drift_problems(self, policy: Evaluation) -> list[Problem]:
        start = self.start
        cost = drift.Cost(drift.forgetting(policy, start), policy.kl, fmean(policy.lengths))
        if self.learned_reward and (excess := cost.excess(self.config)):
            seen = f"the model has over-optimised its learned reward: {excess}"
            return [Problem(drift.RULE, seen, gamed=True)]
        # A low score has little to lose, so no fall from it is ever clear.
        if policy.kl > self.config.far_drift and versus(policy, start).lead < 1:
            seen = (
                f"the model moved {policy.kl:.2g} nats a token with nothing to show for it "
                f"(validation score went from {start.score:.3g} to {policy.score:.3g})"
            )
            return [Problem("collapse", seen)]
        return []


def _setbacks(policy: Evaluation, other: Evaluation, when: str, sigmas: float) -> list[Problem]:
    """The score on which `policy` is clearly worse than `other`."""
    monitored = compare(policy.monitor_rewards or (), other.monitor_rewards or ())
    if versus(policy, other).outcome(sigmas) == "worse":
        return [Problem("score_falling", _fell(other, when, policy))]
    if monitored.outcome(sigmas) == "worse":
        seen = (
            f"the independent score fell from {monitor_score(other):.3g} {when} to "
            f"{monitor_score(policy):.3g}, while the reward went from {other.score:.3g} to "
            f"{policy.score:.3g}"
        )
        return [Problem("reward_hacking", seen, gamed=True)]
    return []


def _fell(other: Evaluation, when: str, policy: Evaluation) -> str:
    before, after = apart(other.score, policy.score)
    seen = f"validation score fell from {before} {when} to {after}"
    failed = f", with {policy.unscored:.0%} of the responses unscored"
    return seen + failed * (policy.unscored > other.unscored)


def _one_answer(policy: Evaluation) -> Problem:
    seen = f"the answer is the same whatever the prompt, and scores {policy.score:.3g}"
    return Problem("degenerate_text", seen)
