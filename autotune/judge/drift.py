"""What a policy has paid for its gain.

A learned reward is right only near the text that it was fitted to, so it goes on rising while the
model is ruined. No score can show that, but the model's hold on ordinary language does. With a
checked reward a right answer is right however far the model has moved, and drift is only a cost.
"""

import math
from typing import NamedTuple

from autotune.watchdog.config import HealthConfig, WatchdogConfig
from autotune.watchdog.verdict import apart
from trainer.interface import Evaluation
from trainer.rewards.config import RewardConfig

RULE = "over_optimisation"
_FEWEST_TOKENS = 10
"""One word costs several nats whenever it changes, so a shorter response is allowed as many."""
_FEWEST_VALUES, _NEARLY_ALL = 8, 0.9


def reward_is_learned(config: WatchdogConfig, reward: RewardConfig, start: Evaluation) -> bool:
    """A function that gives nearly every response a value of its own is taken to wrap a model."""
    if config.reward_kind != "auto":
        return config.reward_kind == "learned"
    values = [value for value in start.first_rewards if math.isfinite(value)]
    graded_finely = len(set(values)) >= max(_FEWEST_VALUES, _NEARLY_ALL * len(values))
    return bool(reward.model or reward.judge.url or (reward.function and graded_finely))


def forgetting(policy: Evaluation, start: Evaluation) -> float | None:
    """Perplexity on text that was never trained on, as a multiple of the starting model's."""
    if policy.general_perplexity and start.general_perplexity:
        return policy.general_perplexity / start.general_perplexity
    return policy.perplexity / start.perplexity if policy.perplexity and start.perplexity else None


class Cost(NamedTuple):
    forgetting: float | None
    kl: float
    response_tokens: float

    def allowed_kl(self, config: HealthConfig) -> float:
        """The KL at which a learned reward's drift runs out, if forgetting keeps in step."""
        limit = config.far_drift * max(1, _FEWEST_TOKENS / max(self.response_tokens, 1))
        forgotten = math.log(self.forgetting or 1) / math.log(config.max_forgetting)
        return min(limit, self.kl / forgotten) if forgotten > 0 and self.kl > 0 else limit

    def excess(self, config: HealthConfig) -> str | None:
        """The limit that it has passed, as a clause."""
        if self.forgetting and self.forgetting > config.max_forgetting:
            times, most = apart(self.forgetting, config.max_forgetting)
            return (
                f"perplexity on unseen text is {times} times what it was, over the limit of {most}"
            )
        limit = self.allowed_kl(config)
        seen = "KL is {}, over the limit of {}".format(*apart(self.kl, limit))
        return seen if self.kl > limit else None
