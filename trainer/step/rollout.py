"""From prompts to scored episodes, alike for training, validation, the probe and `eval`."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trainer.config import TrainerConfig
from trainer.data.demonstrations import demonstration
from trainer.data.examples import Prompt
from trainer.episodes.episode import Episode, Turn
from trainer.episodes.play import play
from trainer.inputs.setup import Setup
from trainer.interface import Notice, Script
from trainer.models.policy import Policy
from trainer.parallel.group import Group
from trainer.parallel.layout import WeightLayout
from trainer.rewards.reward import Reward, failure
from trainer.rollout.engine import RolloutEngine
from trainer.rollout.pasts import Past
from trainer.step.out_of_memory import Retrier


class Rollouts:
    """All workers call each method together. They divide the work, and each gets every result."""

    def __init__(
        self,
        config: TrainerConfig,
        setup: Setup,
        engine: RolloutEngine,
        group: Group,
        notices: list[Notice],
    ) -> None:
        self._config, self._setup, self.engine, self._group = config, setup, engine, group
        self._notices = notices

    def sample(
        self, prompts: Sequence[Prompt], uniforms_BT: Tensor, greedy: bool = False
    ) -> list[Episode]:
        """Each prompt's row of random numbers decides all of its episode's tokens."""
        rows = list(self._group.share(range(len(prompts))))
        own_BT, pasts = uniforms_BT[rows], dict[int, Past]()

        def speak(episodes: Mapping[int, Episode], most: int) -> list[Turn]:
            nonlocal pasts
            pasts = {row: pasts.get(row) or Past() for row in episodes if self._setup.stage}
            used_b1 = torch.tensor([[len(one.tokens)] for one in episodes.values()])
            places_bt = (used_b1 + torch.arange(most)) % own_BT.shape[1]
            contexts = [one.context for one in episodes.values()]
            return say(contexts, own_BT[[*episodes]].gather(1, places_bt), [*pasts.values()])

        with self.engine.speaking(greedy) as say:
            own = play(self._config, self._setup, [prompts[row] for row in rows], speak)
        return self.score(self._group.gather(own))

    def perform(self, prompts: Sequence[Prompt], scripts: Sequence[Script]) -> list[Episode]:
        """As if the model had said these turns. Tools and environments answer them afresh."""
        rows = self._group.share(range(len(prompts)))
        own, stops = [scripts[row] for row in rows], self._setup.stop_tokens

        def speak(episodes: Mapping[int, Episode], most: int) -> list[Turn]:
            said = [own[row][len(one.turns)] for row, one in episodes.items()]
            return [Turn.given(tokens, tokens[-1] in stops) for tokens in said]

        asked, turns = [prompts[row] for row in rows], list(map(len, own))
        return self.score(self._group.gather(play(self._config, self._setup, asked, speak, turns)))

    def demonstrate(self, prompts: Sequence[Prompt], column: str) -> dict[int, Episode]:
        """The demonstrations in `column`, performed and scored, under their prompts' places."""
        scripts = {
            place: [self._setup.chat.said(turn, prompt) for turn in turns]
            for place, prompt in enumerate(prompts)
            if (turns := demonstration(prompt, column))
        }
        performed = self.perform([prompts[place] for place in scripts], list(scripts.values()))
        return dict(zip(scripts, performed, strict=True))

    def score(self, episodes: list[Episode], reward: Reward | None = None) -> list[Episode]:
        """Fill in each one's reward, or why it has none."""
        sound = [one for one in episodes if not one.lost]
        own = self._group.share(sound)
        asked = [one.prompt for one in own], [one.text for one in own]
        scores = [(reward or self._setup.reward).score(*asked)] if own else []
        left = iter(sound)
        for part in self._group.gather(scores):
            for row, episode in zip(range(len(part.values)), left, strict=False):
                episode.reward, episode.components = part.values[row], part.components[row]
                episode.failure = part.failures.get(row)
        for one in episodes:
            if one.lost:
                one.reward = math.nan
                one.failure = failure("the environment", one.lost, one.prompt, one.text)
        return episodes

    def note_unscored(self, episodes: Sequence[Episode]) -> None:
        if (failures := [one.failure for one in episodes if one.failure]) and not self._group.rank:
            count = f"{len(failures)} of {len(episodes)} responses"
            message = f"{count} could not be scored and were left out. The first: {failures[0]}"
            self._notices.append(Notice("invalid_reward", message))


def frozen_rollouts(config: TrainerConfig, setup: Setup) -> Rollouts:
    """From the model that `config` starts with, in one copy, and with nothing to train it."""
    policy = Policy(config.model, setup.model_path, stop_tokens=setup.stop_tokens, frozen=True)
    layout = WeightLayout(Group())
    return Rollouts(
        config, setup, RolloutEngine(config, setup, policy, layout, Retrier([])), layout.group, []
    )
