"""The reward gate: it keeps a reward that has broken away from the weights.

Rolling back cannot cure a broken reward, but waiting can. So the gate must tell a reward that has
changed from a policy that has: by scoring known responses again, and by how far one bounded step
can move the mean.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

from autotune.pilot.actions import Action, act, note
from autotune.pilot.state import Stateful
from autotune.store.run_records import Record
from autotune.watchdog.verdict import Verdict
from trainer.interface import Knobs
from trainer.signals import Signals

Rescore = Callable[[], Sequence[float]]
"""Scores the same few responses each time that it is called."""

INVALID, OUTLIERS = "invalid_reward", "reward_outliers"
CHANGED, JUMP = "reward_changed", "reward_jump"
_LEVEL_STEPS = 3
_MIN_STEPS = 5
_NOISE_STEPS = 24


class Suspicion(Record):
    """A stretch of steps in which the reward is not trusted."""

    rule: str
    step: int
    clip: tuple[float, float] | None
    """The clip to go back to afterwards."""


class Gate(Stateful):
    reward_range: tuple[float, float] | None = None
    suspicion: Suspicion | None = None
    trusted_rewards: list[tuple[int, float]] = []
    """The newest trusted steps, each with its mean reward."""
    known_rewards: list[list[float]] = []
    """What the known responses scored, the newest times that the reward was trusted."""

    @property
    def _span(self) -> float:
        low, high = self.reward_range or (0.0, 0.0)
        return high - low

    def screen(
        self,
        batch: Signals,
        knobs: Knobs,
        last_kl: float,
        rescore: Rescore | None,
        validating: bool,
    ) -> list[Action]:
        """Begin, go on with or end a suspicion, from a batch that has not been learned from yet."""
        held, known = self.suspicion, None
        verdict = self._invalid(batch) or self._outliers(batch)
        if verdict is None and rescore and (validating or self._wants_rescore(batch)):
            known = list(rescore())
        verdict = verdict or self._changed(batch, known) or self._jump(batch, last_kl)
        if held and verdict and verdict.rule == held.rule:
            if batch.step - held.step < self.config.gate.max_steps:
                return []
            return [self._give_up(verdict, batch, known, knobs)]
        actions = []
        if held:
            seen = f"the trouble with the reward that began at step {held.step} has passed"
            passed = Verdict(held.rule, batch.step, "note", seen, {"steps": batch.step - held.step})
            actions.append(self._resume(passed, "went on as before", knobs))
            knobs = actions[0].apply(knobs)
        if verdict:
            actions.append(self._suspect(verdict, knobs))
        else:
            self._trust(batch, known)
        return actions

    def _invalid(self, batch: Signals) -> Verdict | None:
        share = batch.invalid_rewards or 0.0
        if share <= self.config.gate.max_invalid and share < 1:
            return None
        seen = f"{share:.0%} of the rewards failed or were not finite"
        return Verdict(INVALID, batch.step, "warning", seen, {"invalid_rewards": share})

    def _outliers(self, batch: Signals) -> Verdict | None:
        margin, (low, high) = (
            self.config.gate.outlier_ranges * self._span,
            self.reward_range or (0, 0),
        )
        if not margin or batch.reward_min is None or batch.reward_max is None:
            return None
        if low - margin <= batch.reward_min and batch.reward_max <= high + margin:
            return None
        extreme = max(batch.reward_min, batch.reward_max, key=lambda value: abs(value - low))
        seen = f"a reward of {extreme:.4g} came, where all had been from {low:.3g} to {high:.3g}"
        evidence = {"reward": extreme, "low": low, "high": high}
        return Verdict(OUTLIERS, batch.step, "warning", seen, evidence)

    def _wants_rescore(self, batch: Signals) -> bool:
        if self.suspicion or len(self.known_rewards) < 2:
            return True
        level, noise = self._level()
        lurched = abs((batch.reward or 0.0) - level) > self.config.gate.sigmas / 2 * noise
        return lurched or batch.step % self.config.gate.rescore_steps == 0

    def _changed(self, batch: Signals, known: list[float] | None) -> Verdict | None:
        earlier = self.known_rewards
        if known is None or len(earlier) < 2 or not self._span:
            return None
        # A judge that samples never gives quite the same marks twice.
        noise = fmean(_distance(*pair) for pair in pairwise(earlier))
        limit = max(self.config.gate.sigmas * noise, self.config.gate.min_jump * self._span)
        moved = _distance(earlier[-1], known)
        if not moved > limit:
            return None
        before, now = (" and ".join(f"{v:.3g}" for v in values) for values in (earlier[-1], known))
        seen = f"the reward itself changed: responses that scored {before} now score {now}"
        return Verdict(CHANGED, batch.step, "warning", seen, {"moved": moved, "limit": limit})

    def _jump(self, batch: Signals, last_kl: float) -> Verdict | None:
        config = self.config.gate
        if batch.reward is None or len(self.trusted_rewards) < _MIN_STEPS or not self._span:
            return None
        level, noise = self._level()
        # Pinsker's inequality: the most that the last step can have moved a bounded mean.
        earned = math.sqrt(last_kl * (batch.response_tokens or 1) / 2)
        limit = max(config.sigmas * noise, self._span * max(config.min_jump, earned))
        if self.suspicion and self.suspicion.rule == JUMP:
            limit /= 2  # Or the luckiest batch of a bad stretch would get through.
        # A rise may be the policy finding a prize that it had never seen, and is left alone.
        if level - batch.reward <= limit:
            return None
        seen = (
            f"mean reward dropped from {level:.3g} to {batch.reward:.3g} in one step, "
            "more than the policy's change explains"
        )
        evidence = {"before": level, "reward": batch.reward, "limit": limit}
        return Verdict(JUMP, batch.step, "warning", seen, evidence)

    def _level(self) -> tuple[float, float]:
        """The recent mean reward, and its noise from step to step."""
        rewards = [reward for _, reward in self.trusted_rewards]
        if len(rewards) < 2:
            return 0.0, 0.0
        noise = math.sqrt(fmean((b - a) * (b - a) for a, b in pairwise(rewards)) / 2)
        return fmean(rewards[-_LEVEL_STEPS:]), noise

    def _suspect(self, verdict: Verdict, knobs: Knobs) -> Action:
        clip = knobs.reward_clip
        self.suspicion = Suspicion(rule=verdict.rule, step=verdict.step, clip=clip)
        if verdict.rule != OUTLIERS:
            return act(verdict, "adjust", "paused learning until the reward recovers")
        if clip is not None:
            return note(verdict, "the configured clip bounds it, but inspect the reward")
        # A little room, so that a real but rare prize still ranks above every ordinary reward.
        room, (low, high) = self._span / 10, self.reward_range or (0, 0)
        return act(verdict, "adjust", "", knobs, {"reward_clip": (low - room, high + room)})

    def _give_up(
        self, verdict: Verdict, batch: Signals, known: list[float] | None, knobs: Knobs
    ) -> Action:
        lasted = f"that has lasted {self.config.gate.max_steps} steps"
        if verdict.rule == INVALID:
            return act(verdict, "stop", f"{lasted}, so stopped")
        self.trusted_rewards, self.known_rewards = [], []
        self._trust(batch, known)
        return self._resume(verdict, f"{lasted}, so accepted it as the new normal", knobs)

    def _resume(self, verdict: Verdict, done: str, knobs: Knobs) -> Action:
        held, self.suspicion = self.suspicion, None
        if held is None or held.clip == knobs.reward_clip:
            return note(verdict, done)
        return act(verdict, "adjust", done, knobs, {"reward_clip": held.clip})

    def _trust(self, batch: Signals, known: list[float] | None) -> None:
        if known and all(map(math.isfinite, known)):
            self.known_rewards = [*self.known_rewards[-_NOISE_STEPS:], known]
        if batch.reward is None or batch.reward_min is None or batch.reward_max is None:
            return
        low, high = self.reward_range or (batch.reward_min, batch.reward_max)
        self.reward_range = (min(low, batch.reward_min), max(high, batch.reward_max))
        newest = self.trusted_rewards[-_NOISE_STEPS:]
        self.trusted_rewards = [*newest, (batch.step, batch.reward)]


def _distance(before: Sequence[float], now: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(before, now, strict=True))
