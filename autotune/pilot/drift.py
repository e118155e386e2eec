"""What a policy has paid for its gain, and the brake that holds a run back from paying too much.

A learned reward is right only near the text that it was fitted to, so it goes on rising while the
model is ruined. No score can show that, but the model's hold on ordinary language does. With a
checked reward a right answer is right however far the model has moved, and drift is only a cost.
"""

import math
from typing import NamedTuple

from autotune.config.run_config import RunConfig
from autotune.pilot.actions import Action, act
from autotune.pilot.scores import progress
from autotune.pilot.state import Stateful
from autotune.watchdog.config import WatchdogConfig
from autotune.watchdog.verdict import Verdict
from trainer.interface import Evaluation
from trainer.knobs import Knobs

RULE = "over_optimisation"
_FEWEST_TOKENS = 10
"""One word costs several nats whenever it changes, so a shorter response is allowed as many."""
_FEWEST_VALUES = 8
_BRAKES_FROM, _AIM = 0.4, 0.9
"""Shares of the allowed drift."""
_HORIZON_STEPS = 4
_FURTHER, _LEAST_FURTHER = 1.5, 0.1
_DEEPEST_CUT, _LEAST_CUT = 0.3, 0.8


def reward_is_learned(config: RunConfig, start: Evaluation) -> bool:
    """A judge that is shown the right answer checks it. A function may wrap a model."""
    from trainer.inputs.sources import reward_config

    if config.watchdog.reward_kind != "auto":
        return config.watchdog.reward_kind == "learned"
    reward = reward_config(config) if config.task else config.reward
    if reward.model is not None or start.distinct_answers:
        return reward.model is not None
    values = [value for value in start.first_rewards if math.isfinite(value)]
    graded_finely = len(set(values)) >= max(_FEWEST_VALUES, 0.9 * len(values))
    return reward.judge.url is not None or (bool(reward.function) and graded_finely)


def forgetting(policy: Evaluation, start: Evaluation) -> float | None:
    """Perplexity on text that was never trained on, as a multiple of the starting model's."""
    if policy.general_perplexity and start.general_perplexity:
        return policy.general_perplexity / start.general_perplexity
    return policy.perplexity / start.perplexity if policy.perplexity and start.perplexity else None


def distance(policy: Evaluation, start: Evaluation) -> float:
    """Nats a token: the KL on the policy's own text, or what it has lost on the task's if more.

    Training lets a model forget how prompts are worded, so that counts only if its score fell too.
    """
    at_floor = max(policy.rewards, default=0) <= min(start.rewards, default=0)
    if policy.perplexity and start.perplexity and (at_floor or progress(policy, start) <= -1):
        return max(policy.kl, math.log(policy.perplexity / start.perplexity))
    return policy.kl


def has_saturated(policy: Evaluation, earlier: Evaluation) -> bool:
    """Whether a policy has drifted well beyond an earlier one, and gained no reward by it."""
    further = policy.kl > max(_FURTHER * earlier.kl, earlier.kl + _LEAST_FURTHER)
    return further and progress(policy, earlier) < 1


class Cost(NamedTuple):
    forgetting: float | None
    kl: float
    response_tokens: float

    def spent(self, config: WatchdogConfig) -> float:
        """The share that is used up of the drift that a learned reward is allowed."""
        return max(self._forgotten(config), self.kl / self._kl_limit(config))

    def in_words(self, config: WatchdogConfig) -> str:
        if self.forgetting and self._forgotten(config) >= self.spent(config):
            return (
                f"perplexity on text that it never trained on is {self.forgetting:.3g} times the "
                f"starting model's, for a limit of {config.health.max_forgetting:g}"
            )
        return f"KL is {self.kl:.3g}, for a limit of {self._kl_limit(config):.3g}"

    def _forgotten(self, config: WatchdogConfig) -> float:
        return math.log(self.forgetting or 1) / math.log(config.health.max_forgetting)

    def _kl_limit(self, config: WatchdogConfig) -> float:
        return config.health.far_drift * max(1, _FEWEST_TOKENS / max(self.response_tokens, 1))


class Brake(Stateful):
    """Slows the run so that its drift levels off under the limit.

    Adam's steps are as long however strong the KL penalty is, so the learning rate must fall too.
    """

    readings: list[tuple[int, float]] = []
    """The newest steps that were measured, each with its share of the allowed drift."""

    def overran(self, step: int) -> bool:
        return any(at == step and spent > 1 for at, spent in self.readings)

    def apply(self, step: int, cost: Cost, knobs: Knobs) -> list[Action]:
        config, spent = self.config, cost.spent(self.config)
        if not math.isfinite(spent):
            return []
        last = self.readings[-1][0] if self.readings else 0
        then, before = [(0, 0.0), *self.readings][-2:][0]
        self.readings = [*self.readings[-63:], (step, spent)]
        ahead = (spent - before) / max(step - then, 1) * _HORIZON_STEPS
        # The first reading past the limit is for a validation to confirm, and a rollback to cure.
        if spent <= _BRAKES_FROM or ahead <= 0 or (spent > 1 and not self.overran(last)):
            return []
        if (cut := max(_AIM - spent, (1 - spent) / 2) / ahead) > _LEAST_CUT:
            return []
        changes = {"lr": knobs.lr * max(cut, _DEEPEST_CUT)}
        if knobs.kl_controller != "hold":
            changes["kl_coef"] = max(knobs.kl_coef * 2, config.recovery.drift_min_coef)
        if knobs.kl_controller != "fixed" and 0 < cost.kl < knobs.kl_target:
            changes["kl_target"] = cost.kl  # Or the controller would go on to the old one.
        seen = (
            f"the model is on course to over-optimise its learned reward: {cost.in_words(config)}"
        )
        verdict = Verdict(RULE, step, "warning", seen, {"spent": spent, "kl": cost.kl})
        return [act(verdict, "adjust", "held it back", knobs, changes)]
