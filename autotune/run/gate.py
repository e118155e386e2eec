"""The reward gate: it compares the reward with itself, on responses that it has scored before.

That tells a reward that has broken from a policy that has. No rollback cures the first, but
waiting can, and nothing that such a reward says may count against a model.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel, ConfigDict

from autotune.judge.compare import compare
from autotune.pilot.actions import Action, act, note
from autotune.store.run_records import Record
from autotune.watchdog.noise import noise
from autotune.watchdog.verdict import Verdict
from trainer.interface import Evaluation, Learner, Script
from trainer.signals import Signals

INVALID, OUTLIERS, CHANGED = "invalid_reward", "reward_outliers", "reward_changed"
_EACH_HALF, _SIGMAS = 8, 2.5
"""The known responses are this many bad ones and as many good. Nearly all of one half must move
to reach that many standard errors, so a checker that is sometimes wrong pauses nothing."""
_LEAST_SHIFT, _WILD = 0.1, 10.0
"""In ranges of the rewards so far: a change that matters, and how far out an outlier lies."""
_CHECK_STEPS = 8
"""The known responses are scored this often, and whenever the mean reward lurches."""


class Suspicion(Record):
    rule: str
    step: int
    clip: tuple[float, float] | None
    """The clip to go back to afterwards."""


class GateState(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    known: dict[int, str] = {}
    """Responses to validation prompts, by the prompt's number, from the worst to the best."""
    baseline: list[float] = []
    scripts: dict[int, Script] = {}
    """In place of those, episodes that went well, and did so again when they were replayed."""
    reward_range: tuple[float, float] | None = None
    levels: list[float] = []
    """The newest trusted batches' mean rewards."""
    suspicion: Suspicion | None = None
    changes: int = 0
    """How often a changed reward has been accepted."""


class Gate:
    def __init__(self, learner: Learner[Any, Any], patience_steps: int) -> None:
        self._learner, self._patience_steps = learner, patience_steps
        self.state = GateState()
        self.failing = 0.0
        """The share of the known responses that the reward last failed on."""

    @property
    def pauses(self) -> bool:
        return self.state.suspicion is not None and self.state.suspicion.rule != OUTLIERS

    def screen(self, batch: Signals, rollouts: object) -> list[Action]:
        """Before a batch is learned from."""
        state, wild = self.state, self._outliers(batch)
        if batch.reward is None:
            return self._settle(batch.step, self._failure(batch.step, 1.0))
        lurched = state.levels and abs(batch.reward - state.levels[-1]) > 3 * noise(state.levels)
        failed = max(batch.invalid_rewards or 0, batch.tool_errors or 0)
        odd = state.suspicion or wild or lurched or failed > 1 / 2
        due = odd or batch.step % _CHECK_STEPS == 0
        found, harmless = self._examine(batch.step) if due else (None, False)
        if wild and not found and not self._is_earned(batch, rollouts):
            found = wild
        actions = self._settle(batch.step, found, harmless)
        if not state.suspicion:
            ends = batch.reward_min or 0.0, batch.reward_max or 0.0, *(state.reward_range or ())
            state.reward_range = min(ends), max(ends)
            state.levels = [*state.levels[-2 * _CHECK_STEPS :], batch.reward]
        return actions

    def vouch(self, step: int, policy: Evaluation) -> list[Action]:
        """After an evaluation. Its responses become the known ones, if those show too little."""
        state, renewed = self.state, None
        if policy.responses and not policy.played and not _in_order(state.baseline):
            # Scored afresh, since the luck that made them the best or the worst will not hold.
            known = _extremes(policy)
            renewed = known, list(self._learner.rescore(known))
        found, harmless = self._examine(step)
        if not found and state.suspicion and state.suspicion.rule == OUTLIERS:
            return []  # Only a batch can show that they have passed.
        actions = self._settle(step, found, harmless)
        if renewed and not found:
            state.known, state.baseline = renewed
        if policy.scripts and not found:
            # In a world that is not the same twice, a failure would say nothing.
            state.scripts = {} if self._learner.replay(policy.scripts) else dict(policy.scripts)
        return actions

    def _examine(self, step: int) -> tuple[Verdict | None, bool]:
        """What is wrong with the reward, and whether it still ranks the responses as it did."""
        state, found, now = self.state, None, list[float]()
        if state.scripts:
            self.failing = self._learner.replay(state.scripts)
            share = f"{self.failing:.0%} of the episodes that worked before"
            seen = f"a tool, the environment or the reward now fails in {share}"
            return Verdict(INVALID, step, "warning", seen) if self.failing > 1 / 2 else None, False
        for _ in range(2 if state.known else 0):  # A change shows twice, and luck seldom does.
            now = list(self._learner.rescore(state.known))
            self.failing = fmean(map(math.isnan, now))
            if not (found := self._difference(step, now)):
                break
        return found, found is not None and found.rule == CHANGED and _in_order(now)

    def _difference(self, step: int, now: list[float]) -> Verdict | None:
        if self.failing > 1 / 2:
            return self._failure(step, self.failing)
        baseline = self.state.baseline
        scored = [value for value in baseline if math.isfinite(value)] or [0.0]
        least = _LEAST_SHIFT * (max(scored) - min(scored) or abs(scored[0]))
        for before, after in zip(_halves(baseline), _halves(now), strict=True):
            moved = compare(after, before)
            if moved.outcome(_SIGMAS) in ("better", "worse") and abs(moved.gap) > least:
                was = fmean(filter(math.isfinite, before))
                seen = f"responses that scored {was:.3g} now score {was + moved.gap:.3g}"
                if len(set(now)) == 1 and _in_order(baseline):
                    seen = f"the reward gives everything {now[0]:.3g}: {seen}"
                    return Verdict(INVALID, step, "warning", seen)
                return Verdict(CHANGED, step, "warning", f"the reward itself changed: {seen}")
        return None

    def _failure(self, step: int, share: float) -> Verdict:
        seen = f"{share:.0%} of the rewards failed or were not finite"
        return Verdict(INVALID, step, "warning", seen, {"invalid_rewards": share})

    def _outliers(self, batch: Signals) -> Verdict | None:
        low, high = self.state.reward_range or (0.0, 0.0)
        if low == high or batch.reward_min is None or batch.reward_max is None:
            return None
        extreme = max(batch.reward_min, batch.reward_max, key=lambda value: abs(value - low))
        if max(low - extreme, extreme - high) <= _WILD * (high - low):
            return None
        seen = f"a reward of {extreme:.4g} came, where all had been from {low:.3g} to {high:.3g}"
        return Verdict(OUTLIERS, batch.step, "warning", seen, {"reward": extreme})

    def _is_earned(self, batch: Signals, rollouts: object) -> bool:
        """Whether outliers are a rare prize or penalty: one that the same response gets again.

        An episode cannot be asked again, and has the benefit of the doubt.
        """
        ends = batch.reward_min or 0.0, batch.reward_max or 0.0
        pairs = zip(ends, self._learner.rescore_extremes(rollouts), strict=False)
        return all(abs(again - first) < (ends[1] - ends[0]) / 4 for first, again in pairs)

    def _settle(self, step: int, found: Verdict | None, harmless: bool = False) -> list[Action]:
        """Begin, go on with or end a suspicion."""
        state, held = self.state, self.state.suspicion
        lasts = found is not None and held is not None and found.rule == held.rule
        overdue = step - (held.step if held and lasts else step) >= self._patience_steps
        if found and found.rule == INVALID and overdue and self._patience_steps:
            return [act(found, "stop", f"that has lasted {self._patience_steps} steps, so stopped")]
        if found and found.rule != INVALID and (harmless or overdue):
            state.baseline = list(self._learner.rescore(state.known))
            state.reward_range, state.levels, state.changes = None, [], state.changes + 1
            why = "it ranks them as before" if harmless else "it has lasted"
            return [self._resume(found, f"{why}, so accepted it as the new normal")]
        if lasts:
            return []
        if held:
            seen = f"the trouble with the reward that began at step {held.step} has passed"
            passed = self._resume(Verdict(held.rule, step, "note", seen), "went on as before")
            return [passed, *([self._suspect(found, held.clip)] if found else [])]
        return [self._suspect(found, self._learner.knobs.reward_clip)] if found else []

    def _suspect(self, found: Verdict, clip: tuple[float, float] | None) -> Action:
        self.state.suspicion = Suspicion(rule=found.rule, step=found.step, clip=clip)
        if found.rule != OUTLIERS:
            return act(found, "adjust", "paused learning until the reward recovers")
        if clip is not None:
            return note(found, "the configured clip bounds it, but inspect the reward")
        changes = {"reward_clip": self.state.reward_range}
        return act(found, "adjust", "", self._learner.knobs, changes)

    def _resume(self, verdict: Verdict, done: str) -> Action:
        held, self.state.suspicion, knobs = self.state.suspicion, None, self._learner.knobs
        if held is None or held.rule != OUTLIERS or held.clip == knobs.reward_clip:
            return note(verdict, done)
        return act(verdict, "adjust", done, knobs, {"reward_clip": held.clip})


def _extremes(policy: Evaluation) -> dict[int, str]:
    rewards = policy.first_rewards
    order = sorted((n for n, r in enumerate(rewards) if math.isfinite(r)), key=rewards.__getitem__)
    count = min(_EACH_HALF, len(order) // 2)
    return {row: policy.responses[row] for row in order[:count] + order[len(order) - count :]}


def _halves(rewards: Sequence[float]) -> tuple[Sequence[float], Sequence[float]]:
    return rewards[: len(rewards) // 2], rewards[len(rewards) // 2 :]


def _in_order(rewards: Sequence[float]) -> bool:
    """Whether the good responses clearly beat the bad ones."""
    bad, good = _halves(rewards)
    return compare(good, bad).outcome() == "better"
