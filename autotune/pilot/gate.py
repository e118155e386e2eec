"""The reward gate: it keeps a reward that has broken away from the weights.

Rolling back cannot cure a broken reward, but waiting can. So the gate must tell a reward that has
changed from a policy that has: by scoring known responses again, and by how far one bounded step
can move the mean.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from autotune.pilot.actions import Action, act, note
from autotune.pilot.known import KnownScores, Rescaling
from autotune.pilot.state import Stateful
from autotune.store.run_records import Record
from autotune.watchdog.verdict import Verdict
from trainer.knobs import Knobs
from trainer.signals import Signals

Rescore = Callable[[], Sequence[float]]
"""Scores the same few responses each time that it is called."""
Extremes = Callable[[], Sequence[float]]
"""Scores the batch's worst and best responses again."""

INVALID, OUTLIERS = "invalid_reward", "reward_outliers"
CHANGED, JUMP = "reward_changed", "reward_jump"
SUCCESS = "reward_success"
ACCEPTED = "accepted"
"""In an incident's evidence: the reward has changed for good, and every baseline moves with it."""
_LARGEST_PRIZE = 200
"""In ranges. A reward further out is taken for a broken scale, even if it can be repeated."""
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
    known_rewards: list[list[float | None]] = []
    """What the known responses scored, the newest times that the reward was trusted."""
    rescaling: Rescaling | None = None
    """From the old rewards to the new, in the change that was accepted last, if that is known."""

    @property
    def _range(self) -> tuple[float, float]:
        return self.reward_range or (0.0, 0.0)

    @property
    def _span(self) -> float:
        return self._range[1] - self._range[0]

    def screen(
        self,
        batch: Signals,
        knobs: Knobs,
        last_kl: float,
        rescore: Rescore | None,
        validating: bool,
        extremes: Extremes | None = None,
    ) -> list[Action]:
        """Begin, go on with or end a suspicion, from a batch that has not been learned from yet."""
        held, known, invalid = self.suspicion, None, self._invalid(batch)
        outliers = None if invalid else self._outliers(batch)
        if rescore and not invalid and (validating or outliers or self._wants_rescore(batch)):
            known = list(rescore())
            # A run that goes on from another's state may have other known responses.
            self.known_rewards = [old for old in self.known_rewards if len(old) == len(known)]
        comparison = self._compare(known)
        if rescore and comparison and not held and comparison.differs:
            comparison = self._compare(list(rescore()))  # A change shows twice; luck seldom does.
        if comparison and (rescaling := comparison.rescaling()) and self._fits(batch, rescaling):
            seen = f"the reward changed: {comparison.in_words}"
            done = "it ranks them as before, so accepted it as the new normal"
            return [
                self._accept(Verdict(CHANGED, batch.step, "note", seen), done, knobs, rescaling)
            ]
        changed = self._changed(batch, comparison)
        if outliers and not changed and extremes and self._is_earned(batch, extremes):
            earned = replace(outliers, rule=SUCCESS, severity="note")
            self._trust(batch, known)
            return [self._resume(earned, "the response earned it again, so it stands", knobs)]
        verdict = invalid or outliers or changed or self._jump(batch, last_kl)
        if held and verdict and verdict.rule == held.rule:
            if batch.step - held.step < self.config.gate.max_steps:
                return []
            return [self._give_up(verdict, knobs)]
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
        margin, (low, high) = self.config.gate.outlier_ranges * self._span, self._range
        if not margin or batch.reward_min is None or batch.reward_max is None:
            return None
        if low - margin <= batch.reward_min and batch.reward_max <= high + margin:
            return None
        extreme = max(batch.reward_min, batch.reward_max, key=lambda value: abs(value - low))
        seen = f"a reward of {extreme:.4g} came, where all had been from {low:.3g} to {high:.3g}"
        evidence = {"reward": extreme, "low": low, "high": high}
        return Verdict(OUTLIERS, batch.step, "warning", seen, evidence)

    def _is_earned(self, batch: Signals, extremes: Extremes) -> bool:
        """Whether outliers are a rare prize or penalty: one that the same response gets again."""
        (low, high), span, margin = self._range, self._span, self.config.gate.outlier_ranges
        for first, again in zip((batch.reward_min, batch.reward_max), extremes(), strict=True):
            if first is None or (beyond := max(low - first, first - high)) <= margin * span:
                continue
            # Full marks are in scale however small the shaping reward beneath them is.
            in_scale = beyond <= _LARGEST_PRIZE * span or abs(first) <= 1
            if not (in_scale and abs(again - first) <= beyond / 2):
                return False
        return True

    def _wants_rescore(self, batch: Signals) -> bool:
        if self.suspicion or len(self.known_rewards) < 2:
            return True
        level, noise = self._level()
        lurched = abs((batch.reward or 0.0) - level) > self.config.gate.sigmas / 2 * noise
        return lurched or batch.step % self.config.gate.rescore_steps == 0

    def _compare(self, known: list[float] | None) -> KnownScores | None:
        if not known or len(self.known_rewards) < 2 or not self._span:
            return None
        return KnownScores(self.known_rewards, known, self._span, self.config.gate)

    def _fits(self, batch: Signals, rescaling: Rescaling) -> bool:
        """Whether the batch bears out what the known responses say of the new scale."""
        low, high = map(rescaling, self._range)
        room = self.config.gate.min_jump * (high - low)
        ends = (end for end in (batch.reward_min, batch.reward_max) if end is not None)
        return all(low - room <= end <= high + room for end in ends)

    def _changed(self, batch: Signals, comparison: KnownScores | None) -> Verdict | None:
        if comparison is None:
            return None
        suspected = self.suspicion is not None and self.suspicion.rule == CHANGED
        moved, limit = comparison.moved(suspected=suspected), comparison.limit
        if moved <= limit:
            return None
        seen = f"the reward itself changed: {comparison.in_words}"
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
        room, (low, high) = self._span / 10, self._range
        return act(verdict, "adjust", "", knobs, {"reward_clip": (low - room, high + room)})

    def _give_up(self, verdict: Verdict, knobs: Knobs) -> Action:
        lasted = f"that has lasted {self.config.gate.max_steps} steps"
        if verdict.rule == INVALID:
            return act(verdict, "stop", f"{lasted}, so stopped")
        return self._accept(verdict, f"{lasted}, so accepted it as the new normal", knobs)

    def _accept(
        self, verdict: Verdict, done: str, knobs: Knobs, rescaling: Rescaling | None = None
    ) -> Action:
        low, high = self._range
        self.reward_range = (rescaling(low), rescaling(high)) if rescaling else None
        self.trusted_rewards, self.known_rewards, self.rescaling = [], [], rescaling
        evidence = {**verdict.evidence, ACCEPTED: 1.0}
        return self._resume(replace(verdict, evidence=evidence), done, knobs)

    def _resume(self, verdict: Verdict, done: str, knobs: Knobs) -> Action:
        held, self.suspicion = self.suspicion, None
        if held is None or held.clip == knobs.reward_clip:
            return note(verdict, done)
        return act(verdict, "adjust", done, knobs, {"reward_clip": held.clip})

    def _trust(self, batch: Signals, known: list[float] | None) -> None:
        if known:
            scored = [value if math.isfinite(value) else None for value in known]
            self.known_rewards = [*self.known_rewards[-_NOISE_STEPS:], scored]
        if batch.reward is None or batch.reward_min is None or batch.reward_max is None:
            return
        low, high = self.reward_range or (batch.reward_min, batch.reward_max)
        self.reward_range = (min(low, batch.reward_min), max(high, batch.reward_max))
        newest = self.trusted_rewards[-_NOISE_STEPS:]
        self.trusted_rewards = [*newest, (batch.step, batch.reward)]


def accepts_change(actions: Sequence[Action]) -> bool:
    return any(ACCEPTED in action.incident.evidence for action in actions)
