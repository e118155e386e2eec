"""Validates a run's policies, remembers the best, and chooses the one to return."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from autotune.config.run_config import RunConfig
from autotune.drivers.protocols import Assessment, RunState
from autotune.drivers.snapshots import Snapshots
from autotune.pilot import drift, health, known, learning, rightness, scores
from autotune.pilot.actions import Checkup
from autotune.store.checkpoints import Validated
from autotune.watchdog.verdict import Verdict
from trainer.interface import Evaluation, Learner, Sample, filled
from trainer.signals import Signals


class Validator:
    def __init__(
        self,
        learner: Learner[Any, Any],
        snapshots: Snapshots,
        config: RunConfig,
        start: Evaluation,
        initial_test: Evaluation,
    ) -> None:
        self._learner = learner
        self._snapshots = snapshots
        self._config = config.watchdog
        self.learned_reward = drift.reward_is_learned(config, start)
        self.start, self.initial_test = start, initial_test
        self.start = self._with_swap(start)
        self.best = Validated(step=0, evaluation=self.start)
        """The best healthy policy so far. Where the run can roll back, a snapshot holds it."""
        self._current: Validated | None = self.best
        self._returns_last, self._start_rescored = True, False

    def current(self, step: int) -> Evaluation:
        """The current policy's validation, made once a step."""
        if self._current is None or self._current.step != step:
            self._current = Validated(step=step, evaluation=self._evaluate())
        return self._current.evaluation

    def samples(self, step: int) -> tuple[Sample, ...]:
        return self.current(step).samples

    def assess(self, state: RunState) -> Assessment:
        self._notice_change()
        policy, start = self.current(state.step), self.start
        found, row = self._problems(policy), _typical(policy.samples)
        forgetting = drift.forgetting(policy, start)
        details = {
            "problem_rules": [rule for rule, _ in found],
            "reward_kind": "learned" if self.learned_reward else "checked",
            "forgetting": forgetting if math.isfinite(forgetting or 0) else None,
            "unscored": policy.unscored,
            "sample": policy.samples[row],
            "initial_sample": start.samples[row],
            "advice": [learning.RESCORED] * self._start_rescored
            + ([] if found else learning.guessing_advice(policy)),
        }
        figures = start.score, policy.score, policy.score_error, policy.kl
        problems = [seen for _, seen in found]
        return Assessment(*figures, problems, True, start.named, policy.named, details)

    def gain(self, state: RunState, test: Evaluation) -> dict[str, Any]:
        """The result's fields about what the returned policy has gained on held-out prompts."""
        if self._start_rescored:  # Its test responses were not kept, so their score is void.
            gain = learning.held_out_gain([(self.start, self.current(state.step))])
            return {"initial_test_score": None, **gain}
        pairs = [(self.initial_test, test)]
        # An earlier policy was chosen by its validation score, which therefore flatters it.
        if self._returns_last:
            pairs.append((self.start, self.current(state.step)))
        by_length = scores.equal_length_gain(*pairs[0]) if self.learned_reward else None
        return {"equal_length_gain": by_length, **learning.held_out_gain(pairs)}

    def rescore(self) -> tuple[float, ...]:
        """What the starting model's worst and best responses score now."""
        start, count = self.start, known.EACH_HALF
        texts, rewards = start.responses, start.first_rewards
        if not texts:  # A checkpoint of release 0.1.0 holds only samples, and used two of them.
            texts, count = tuple(sample.response for sample in start.samples), 1
        order = [row for row in range(len(texts)) if math.isfinite(rewards[row])]
        order.sort(key=rewards.__getitem__)
        count = min(count, len(order) // 2)
        ends = order[:count] + order[len(order) - count :]
        return self._learner.rescore({row: texts[row] for row in ends})

    def cost(self, batch: Signals) -> drift.Cost:
        """The current policy's drift, at the price of one pass over a page of text."""
        now, before = self._learner.general_perplexity(), self.start.general_perplexity
        forgetting = now / before if now and before else None
        return drift.Cost(forgetting, batch.kl or 0.0, batch.response_tokens or 1.0)

    def healthy(self, step: int) -> bool:
        return not self._problems(self.current(step))

    def remember(self, step: int) -> None:
        """Keep the current policy if it is the best so far."""
        policy = self.current(step)
        if not self._reasons_against(policy, self.best) and (
            _surely(policy) > _surely(self.best.evaluation)
        ):
            self.pin(Validated(step=step, evaluation=policy))
            if self._config.mode != "observe":
                self._snapshots.add(step)

    def checkup(self, step: int, *, explores: bool = False) -> Checkup:
        """`explores` says that training still samples more than one answer."""
        config, policy, start = self._config, self.current(step), self.start
        sigmas = config.health.sigmas
        faults = self._faults(policy, self.best, sigmas)
        patient = explores and not self.learned_reward
        if faults and patient and health.may_be_a_phase(faults, policy, start, config):
            # It is not fit to be returned, but no rollback would teach it the rarer answers.
            faults = health.regressions(policy, self.best.evaluation, "before", sigmas)
            if not faults:
                return Checkup(None, False, True, self.best.step, text_passes=True)
        if _unscored(faults):
            return Checkup(None, False, True, self.best.step)
        if faults and config.mode == "auto":
            self._review(step, faults)
            faults = self._faults(policy, self.best, sigmas)
        best, setback = self.best, None
        if faults:
            evidence = {"score": policy.score, "best_score": best.evaluation.score}
            evidence |= {"repetition": policy.repetition, "diversity": policy.diversity}
            setback = Verdict(
                faults[0][0], step, "alarm", _in_words(faults), evidence, best.step + 1
            )
        improving = not faults and scores.progress(policy, best.evaluation) > sigmas
        gained = scores.progress(policy, start) > 1
        text_passes = all(
            health.is_excused(measure, policy, start, self.learned_reward)
            for measure in health.suspect_text(policy, start, config)
        )
        return Checkup(setback, improving, gained, best.step, text_passes)

    def rewind(self, step: int, point: int) -> None:
        self._current = None
        if self.best.step > point:
            self.pin(Validated(step=point, evaluation=self.current(step)))

    def rebase(self) -> None:
        """Score the starting policy and the best one again, by a reward that has changed."""
        learner, best, held = self._learner, self.best.step, self._snapshots.restore_points
        learner.forget_start()
        with self._visiting():
            if 0 in held:
                self._snapshots.restore(0)
                self.start, self.initial_test = self._evaluate(), learner.evaluate("test")
            if best in held:
                self._snapshots.restore(best)
                self.best = Validated(step=best, evaluation=self._evaluate())
        learner.forget_start()  # The next trial's reward may start out as this one did.
        if 0 in held and self._problems(self.best.evaluation):
            self.pin(Validated(step=0, evaluation=self.start))
        self._current = None

    def choose(self, state: RunState, *, reward_trusted: bool) -> tuple[int, str] | None:
        step = state.step
        policy = self.current(step)
        faults = self._reasons_against(policy, self.best)
        if faults and reward_trusted and not _unscored(faults):
            self._review(step, faults)
            faults = self._reasons_against(policy, self.best)
        if faults:
            self._snapshots.restore(self.best.step)
            self._current = Validated(step=step, evaluation=self.best.evaluation)
        self._returns_last = not faults
        if self._learner.policy_step == 0:
            return 0, _in_words(faults) or "no step was kept"
        return (self.best.step, _in_words(faults)) if faults else None

    def pin(self, best: Validated) -> None:
        self.best = best
        self._snapshots.pinned = best.step

    def _notice_change(self) -> None:
        """Where no gate has watched the reward, make sure that it still scores the start alike."""
        start = self.start
        if self._config.mode not in ("off", "observe") or not start.responses:
            return
        now = self._learner.rescore(dict(enumerate(start.responses)))
        if abs(scores.lead(now, start.first_rewards)) > self._config.gate.sigmas:
            moved, _ = scores.mean_gap(now, start.first_rewards)
            # Rounding can move every reward of a model the same way.
            if abs(moved) > start.score_error:
                score = start.score + moved
                self.start = replace(start, rewards=now, response_rewards=(), score=score, named={})
                self._start_rescored = True

    def _evaluate(self) -> Evaluation:
        return self._with_swap(self._learner.evaluate("val"))

    def _with_swap(self, policy: Evaluation) -> Evaluation:
        """It calls the reward as often again, so it is made only where it can decide something."""
        texts = policy.responses
        wanted = rightness.has_few_labels(policy) or health.suspect_text(
            policy, self.start, self._config
        )
        if policy.swapped_rewards or len(texts) < 2 or not wanted:
            return policy
        swapped = {row: texts[other] for row, other in enumerate(rightness.partners(len(texts)))}
        return replace(policy, swapped_rewards=self._learner.rescore(swapped))

    def _problems(self, policy: Evaluation) -> list[health.Problem]:
        return health.problems(policy, self.start, self._config, learned_reward=self.learned_reward)

    def _faults(self, policy: Evaluation, rival: Validated, sigmas: float) -> list[health.Problem]:
        return self._problems(policy) or health.regressions(
            policy, rival.evaluation, f"at step {rival.step}", sigmas
        )

    def _reasons_against(self, policy: Evaluation, rival: Validated) -> list[health.Problem]:
        """Why an earlier policy should be returned rather than this one."""
        faults, earlier = (
            self._faults(policy, rival, self._config.health.return_sigmas),
            rival.evaluation,
        )
        if (
            not faults
            and self.learned_reward
            and rival.step
            and drift.has_saturated(policy, earlier)
        ):
            seen = f"KL had grown from {earlier.kl:.2g} at step {rival.step} to {policy.kl:.2g}"
            return [(drift.RULE, f"{seen} with no clear gain in reward")]
        return faults

    def _review(self, step: int, faults: list[health.Problem]) -> None:
        """Validate every snapshot afresh, and find the best.

        This places an onset between two scheduled validations, and discards a score that a
        broken reward once gave.
        """
        held = self._snapshots.restore_points
        best = Validated(step=0, evaluation=self.start) if 0 in held else self.best
        # A reward that is being hacked cannot say which snapshot is best.
        merit = _by_monitor if faults[0][0] == "reward_hacking" else _surely
        with self._visiting():
            for at in (at for at in held if 0 < at < step):
                self._snapshots.restore(at)
                policy = self._evaluate()
                better = merit(policy) >= merit(best.evaluation)
                if better and not self._reasons_against(policy, best):
                    best = Validated(step=at, evaluation=policy)
        self.pin(best)

    @contextmanager
    def _visiting(self) -> Iterator[None]:
        """Come back to the current state after restoring others."""
        now = self._learner.snapshot()
        try:
            yield
        finally:
            self._learner.restore(now)


def _typical(samples: tuple[Sample, ...]) -> int:
    """The row with the median reward: neither a boast nor a slur."""
    rewards = filled([math.nan if one.reward is None else one.reward for one in samples])
    return sorted(range(len(samples)), key=rewards.__getitem__)[len(samples) // 2]


def _unscored(faults: list[health.Problem]) -> bool:
    """Whether the reward failed, which says nothing about the policy."""
    return any(rule == "invalid_reward" for rule, _ in faults)


def _in_words(faults: list[health.Problem]) -> str:
    return " and ".join(seen for _, seen in faults)


def _surely(policy: Evaluation) -> float:
    """A score that one wild reward cannot raise, since it raises the error as much."""
    return policy.score - policy.score_error


def _by_monitor(policy: Evaluation) -> float:
    return scores.monitor_score(policy) or 0.0
