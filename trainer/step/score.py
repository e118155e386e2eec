"""Rewards for a batch of responses, divided between the workers."""

from collections.abc import Sequence

from trainer.data.examples import Prompt
from trainer.interface import Notice
from trainer.parallel.group import Group
from trainer.rewards.reward import Reward


class Scoring:
    def __init__(self, group: Group, notices: list[Notice]) -> None:
        self._group = group
        self._notices = notices

    def __call__(
        self, reward: Reward, prompts: Sequence[Prompt], texts: Sequence[str]
    ) -> list[float]:
        """One value for each text, NaN where the reward failed."""
        own_texts = self._group.share(texts)
        own = [reward.score(self._group.share(prompts), own_texts)] if own_texts else []
        parts = self._group.gather(own)
        failures = [failure for part in parts for failure in part.failures]
        if failures and self._group.rank == 0:
            message = (
                f"{len(failures)} of {len(texts)} responses could not be scored and were left "
                f"out. The first: {failures[0]}"
            )
            self._notices.append(Notice("invalid_reward", message))
        return [value for part in parts for value in part.values]
