"""Validates a run's policies, remembers the best, and chooses the one to return."""

from typing import Any

from autotune.drivers.protocols import Assessment, RunState
from autotune.drivers.snapshots import Snapshots
from autotune.pilot import health
from autotune.pilot.actions import Checkup
from autotune.store.checkpoints import Validated
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.verdict import Verdict
from trainer.interface import Evaluation, Learner, Sample


class Validator:
    def __init__(
        self,
        learner: Learner[Any, Any],
        snapshots: Snapshots,
        config: WatchdogConfig,
        start: Evaluation,
    ) -> None:
        self.start = start
        self.best = Validated(step=0, evaluation=start)
        """The best healthy policy so far. Where the run can roll back, a snapshot holds it."""
        self._learner = learner
        self._snapshots = snapshots
        self._config = config
        self._current: Validated | None = self.best

    def current(self, step: int) -> Evaluation:
        """The current policy's validation, made once a step."""
        if self._current is None or self._current.step != step:
            self._current = Validated(step=step, evaluation=self._learner.evaluate("val"))
        return self._current.evaluation

    def samples(self, step: int) -> tuple[Sample, ...]:
        return self.current(step).samples

    def assess(self, state: RunState) -> Assessment:
        policy, problems = self.current(state.step), self.problems(state.step)
        return Assessment(self.start.score, policy.score, policy.score_error, policy.kl, problems)

    def rescore(self) -> tuple[float, ...]:
        """What the starting model's worst and best samples score now."""
        samples = self.start.samples
        order = sorted((s.reward, row) for row, s in enumerate(samples) if s.reward is not None)
        ends = order[:1] + order[-1:]
        return self._learner.rescore({row: samples[row].response for _, row in ends})

    def problems(self, step: int) -> list[str]:
        return [seen for _, seen in health.problems(self.current(step), self.start, self._config)]

    def remember(self, step: int) -> None:
        """Keep the current policy if it is the best so far."""
        policy, best = self.current(step), self.best.evaluation
        sound = not self._faults(policy, self.best, self._config.health.return_sigmas)
        if sound and _surely(policy) > _surely(best):
            self.pin(Validated(step=step, evaluation=policy))
            if self._config.mode != "observe":
                self._snapshots.add(step)

    def checkup(self, step: int) -> Checkup:
        policy, sigmas = self.current(step), self._config.health.sigmas
        faults = self._faults(policy, self.best, sigmas)
        if _unscored(faults):
            return Checkup(None, False, True, self.best.step)
        if faults and self._config.mode == "auto":
            self._review(step, faults)
            faults = self._faults(policy, self.best, sigmas)
        best, setback = self.best, None
        if faults:
            evidence = {"score": policy.score, "best_score": best.evaluation.score}
            evidence |= {"repetition": policy.repetition, "diversity": policy.diversity}
            setback = Verdict(
                faults[0][0], step, "alarm", _in_words(faults), evidence, best.step + 1
            )
        improving = not faults and health.lead(policy.rewards, best.evaluation.rewards) > sigmas
        gained = health.lead(policy.rewards, self.start.rewards) > 1
        return Checkup(setback, improving, gained, best.step)

    def rewind(self, step: int, point: int) -> None:
        self._current = None
        if self.best.step > point:
            self.pin(Validated(step=point, evaluation=self.current(step)))

    def choose(self, state: RunState, *, reward_trusted: bool) -> tuple[int, str] | None:
        step = state.step
        policy, sigmas = self.current(step), self._config.health.return_sigmas
        faults = self._faults(policy, self.best, sigmas)
        if faults and reward_trusted and not _unscored(faults):
            self._review(step, faults)
            faults = self._faults(policy, self.best, sigmas)
        if faults:
            self._snapshots.restore(self.best.step)
            self._current = Validated(step=step, evaluation=self.best.evaluation)
        if self._learner.policy_step == 0:
            return 0, _in_words(faults) or "no step was kept"
        return (self.best.step, _in_words(faults)) if faults else None

    def _faults(self, policy: Evaluation, rival: Validated, sigmas: float) -> list[health.Problem]:
        return health.problems(policy, self.start, self._config) or health.regressions(
            policy, rival.evaluation, f"at step {rival.step}", sigmas
        )

    def _review(self, step: int, faults: list[health.Problem]) -> None:
        """Validate every snapshot afresh, and find the best.

        This places an onset between two scheduled validations, and discards a score that a
        broken reward once gave.
        """
        learner, best = self._learner, None
        # A reward that is being hacked cannot say which snapshot is best.
        merit = _by_monitor if faults[0][0] == "reward_hacking" else _surely
        now = learner.snapshot()
        try:
            for at in (at for at in self._snapshots.restore_points if at < step):
                self._snapshots.restore(at)
                policy = learner.evaluate("val")
                if best is None or (
                    not self._faults(policy, best, self._config.health.return_sigmas)
                    and merit(policy) >= merit(best.evaluation)
                ):
                    best = Validated(step=at, evaluation=policy)
        finally:
            learner.restore(now)
        self.pin(best or self.best)

    def pin(self, best: Validated) -> None:
        self.best = best
        self._snapshots.pinned = best.step


def _unscored(faults: list[health.Problem]) -> bool:
    """Whether the reward failed, which says nothing about the policy."""
    return any(rule == "invalid_reward" for rule, _ in faults)


def _in_words(faults: list[health.Problem]) -> str:
    return " and ".join(seen for _, seen in faults)


def _surely(policy: Evaluation) -> float:
    """A score that one wild reward cannot raise, since it raises the error as much."""
    return policy.score - policy.score_error


def _by_monitor(policy: Evaluation) -> float:
    return health.monitor_score(policy) or 0.0
