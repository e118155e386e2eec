"""Validates a run's policies, remembers the best, and chooses the one to return."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Any

from autotune.config.run_config import RunConfig
from autotune.judge import drift, health, learned, rightness
from autotune.judge.health import Problem
from autotune.run.gate import Gate
from autotune.run.protocols import RunState
from autotune.run.snapshots import Snapshots
from autotune.store.checkpoints import Validated
from autotune.store.run_records import RunResult
from autotune.watchdog.verdict import Verdict
from trainer.inputs.sources import reward_config
from trainer.interface import Evaluation, Learner, Sample, Split, filled

_MORE_FAILURES = 0.1
"""This much more of an evaluation unscored than at the start calls for an explanation."""


class Validator:
    def __init__(
        self,
        learner: Learner[Any, Any],
        snapshots: Snapshots,
        gate: Gate,
        config: RunConfig,
        start: Evaluation,
        initial_test: Evaluation,
    ) -> None:
        self._learner, self._snapshots, self._gate = learner, snapshots, gate
        self._mode, self.initial_test = config.watchdog.mode, initial_test
        self.learned_reward = drift.reward_is_learned(config.watchdog, reward_config(config), start)
        self._standard = health.Standard(start, config.watchdog.health, self.learned_reward)
        self._standard = replace(self._standard, start=self._with_swap(start))
        self.best = Validated(step=0, evaluation=self.start)
        """The best healthy policy so far. Where the run can roll back, a snapshot holds it."""
        self._current: Validated | None = self.best
        self._returns_last = True

    @property
    def start(self) -> Evaluation:
        return self._standard.start

    def current(self, step: int) -> Evaluation:
        """The current policy's validation, made once a step."""
        if self._current is None or self._current.step != step:
            self._current = Validated(step=step, evaluation=self.evaluate("val"))
        policy = self._current.evaluation
        return policy if policy is self.best.evaluation else self.believed(policy)

    def evaluate(self, split: Split) -> Evaluation:
        policy = self._learner.evaluate(split)
        if self._fails_more(policy) and not self._gate.state.suspicion:
            policy = self._learner.evaluate(split)  # The reward's trouble may have been brief.
        return self._with_swap(policy)

    def believed(self, policy: Evaluation) -> Evaluation:
        """Failures count against the policy only if the reward still scores other responses."""
        outage = self._fails_more(policy) and self._gate.failing >= policy.unscored / 2
        return health.unmeasured(policy) if outage or self._gate.state.suspicion else policy

    def forget(self) -> None:
        self._current = None

    def healthy(self, step: int) -> bool:
        return not self._standard.problems(self.current(step))

    def remember(self, step: int) -> None:
        """Keep the current policy if it is the best so far."""
        if self._beats(policy := self.current(step), self.best):
            self.pin(Validated(step=step, evaluation=policy))
            if self._mode != "observe":
                self._snapshots.add(step)

    def setback(self, step: int) -> Verdict | None:
        """Why the run should go back to its best policy, if it should."""
        if not (found := self._case_for_best(step, final=False)):
            return None
        policy, best = self.current(step), self.best
        evidence = {"score": policy.score, "best_score": best.evaluation.score}
        evidence["gamed"] = float(found[0].gamed and policy.finite)
        return Verdict(found[0].rule, step, "alarm", _in_words(found), evidence, best.step + 1)

    def rebase(self) -> None:
        """Score the starting policy's responses and the best one's by a reward that has changed."""
        self._learner.forget_start()
        self._standard = replace(self._standard, start=self._rescored(self.start))
        self.initial_test = health.unmeasured(self.initial_test)  # Its responses were not kept.
        best = Validated(step=self.best.step, evaluation=self._rescored(self.best.evaluation))
        start = Validated(step=0, evaluation=self.start)
        self.pin(best if best.step and self._beats(best.evaluation, start) else start)

    def pin(self, best: Validated) -> None:
        self.best = best
        self._snapshots.pinned = best.step

    def samples(self, step: int) -> tuple[Sample, ...]:
        return self.current(step).samples

    def rewind(self, step: int, point: int) -> None:
        self.forget()
        if self.best.step > point:
            self.pin(Validated(step=point, evaluation=self.current(step)))

    def choose(self, state: RunState) -> tuple[int, str] | None:
        if found := self._case_for_best(state.step, final=True):
            self._snapshots.restore(self.best.step)
            self._current = Validated(step=state.step, evaluation=self.best.evaluation)
        self._returns_last = not found
        if self._learner.policy_step == 0:
            return 0, _in_words(found) or "no step was kept"
        return (self.best.step, _in_words(found)) if found else None

    def assess(self, state: RunState) -> RunResult:
        policy, start = self.current(state.step), self.start
        found, row = self._standard.problems(policy), _typical(policy.samples)
        return RunResult(
            status="completed",
            problems=[problem.seen for problem in found],
            problem_rules=[problem.rule for problem in found],
            initial_score=start.score,
            score=policy.score,
            score_error=policy.score_error,
            initial_named=dict(start.named),
            named=dict(policy.named),
            kl=policy.kl,
            forgetting=drift.forgetting(policy, start),
            unscored=policy.unscored,
            reward_kind="learned" if self.learned_reward else "checked",
            beats_start=health.versus(policy, start).outcome() == "better",
            one_answer=rightness.gives_one_answer(policy) and not found,
            guesses=rightness.guesses(policy) and not found,
            sample=policy.samples[row],
            initial_sample=start.samples[row],
            rescored=bool(self._gate.state.changes),
            **learned.shifts(start, policy),
        )

    def gain(self, returned: Evaluation, test: Evaluation) -> dict[str, Any]:
        """The result's fields about what the returned policy has gained on held-out prompts."""
        tested, validated = (self.initial_test, test), (self.start, returned)
        # An earlier policy was chosen by its validation score, which therefore flatters it.
        flattered = not self._returns_last and all(map(health.is_measured, tested))
        by_length = learned.equal_length_gain(*tested) if self.learned_reward else None
        gain = learned.held_out_gain([tested] if flattered else [tested, validated])
        return {"equal_length_gain": by_length, **gain}

    def _case_for_best(self, step: int, *, final: bool) -> list[Problem]:
        def case() -> list[Problem]:
            best, policy = self.best, self.current(step)
            return self._standard.case_for(best.evaluation, best.step, policy, final=final)

        if (found := case()) and self._mode != "observe" and not self._gate.state.suspicion:
            self._review(step, by_monitor=found[0].rule == "reward_hacking")
            return case()
        return found

    def _review(self, step: int, *, by_monitor: bool) -> None:
        """Validate every snapshot afresh, and find the best.

        This places an onset between two scheduled validations, and discards any score that a
        broken reward once gave.
        """
        held, now = self._snapshots.restore_points, self._learner.snapshot()
        best = Validated(step=0, evaluation=self.start) if 0 in held else self.best
        try:
            for at in (at for at in held if 0 < at < step):
                self._snapshots.restore(at)
                if self._beats(policy := self.believed(self.evaluate("val")), best, by_monitor):
                    best = Validated(step=at, evaluation=policy)
        finally:
            self._learner.restore(now)
        self.pin(best)
        self.forget()

    def _beats(self, policy: Evaluation, best: Validated, by_monitor: bool = False) -> bool:
        standard, rival = self._standard, best.evaluation
        if standard.problems(policy) or standard.case_for(rival, best.step, policy, final=True):
            return False
        if by_monitor:  # A reward that is being hacked cannot say which is best.
            return (health.monitor_score(policy) or 0) >= (health.monitor_score(rival) or 0)
        # One wild reward raises the error as much as the score.
        return policy.score - policy.score_error > rival.score - rival.score_error

    def _fails_more(self, policy: Evaluation) -> bool:
        return policy.unscored > self.start.unscored + _MORE_FAILURES

    def _rescored(self, policy: Evaluation) -> Evaluation:
        rewards = self._learner.rescore(dict(enumerate(policy.responses)))
        if not rewards:  # The first release kept no responses.
            return health.unmeasured(policy)
        policy = replace(policy, rewards=rewards, response_rewards=(), swapped_rewards=None)
        return self._with_swap(replace(policy, score=fmean(filled(rewards)), named={}))

    def _with_swap(self, policy: Evaluation) -> Evaluation:
        """It calls the reward as often again, so it is made only where it can decide something."""
        texts = policy.responses
        wanted = rightness.has_few_labels(policy) or self._standard.odd_text(policy)
        if policy.swapped_rewards or len(texts) < 2 or not wanted:
            return policy
        swapped = {row: texts[other] for row, other in enumerate(rightness.partners(len(texts)))}
        return replace(policy, swapped_rewards=self._learner.rescore(swapped))


def _typical(samples: tuple[Sample, ...]) -> int:
    """The row with the median reward: neither a boast nor a slur."""
    rewards = filled([math.nan if one.reward is None else one.reward for one in samples])
    return sorted(range(len(samples)), key=rewards.__getitem__)[len(samples) // 2]


def _in_words(problems: list[Problem]) -> str:
    return " and ".join(problem.seen for problem in problems)
