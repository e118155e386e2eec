"""What happened after one prompt. A single response is an episode of one turn."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

from trainer.data.examples import Message, Prompt
from trainer.sequences import Sampled, Tokens, by_token, from_tokens


@dataclass(slots=True)
class Turn:
    tokens: Sequence[int]
    logprobs: Sequence[float]
    """NaN where they are not known."""
    entropy: Sequence[float] | None
    ended: bool
    """False where a length limit cut it off."""
    text: str = ""
    answered: Tokens = ()
    """What the model read after it, if it had another turn."""
    calls: int = 0
    steps: bool = False
    """Whether an environment's `step` got it."""
    errors: int = 0
    void: bool = False
    """Whether it holds neither a call that can be made nor an answer."""

    @classmethod
    def given(cls, tokens: Sequence[int], ended: bool = True) -> "Turn":
        return cls(tokens, [math.nan] * len(tokens), None, ended)

    def within(self, most: int) -> "Turn":
        if len(self.tokens) <= most:
            return self
        entropy = self.entropy and self.entropy[:most]
        return Turn(self.tokens[:most], self.logprobs[:most], entropy, ended=False)


@dataclass(slots=True)
class Episode:
    prompt: Prompt
    """As the model read it, with what an environment added."""
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    """All that followed the prompt. Empty in a run without tools or an environment."""
    out_of_room: bool = False
    out_of_turns: bool = False
    lost: str = ""
    """What became of its environment, if that raised, hung or died."""
    reward: float = math.nan
    """Raw; NaN where the reward failed."""
    components: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None

    @property
    def tokens(self) -> list[int]:
        """The model's own."""
        return [token for turn in self.turns for token in turn.tokens]

    @property
    def context(self) -> Tokens:
        """Ids are only ever appended. Tokenizing the text again might give others."""
        later = (token for turn in self.turns for token in (*turn.tokens, *turn.answered))
        return (*self.prompt.tokens, *later) if self.turns else self.prompt.tokens

    @property
    def ended(self) -> bool:
        return all(turn.ended for turn in self.turns) and not self.out_of_room

    @property
    def text(self) -> str:
        """What a reward reads: the last turn, so that no observation can earn anything."""
        return self.turns[-1].text

    @property
    def shown(self) -> str:
        """For people to read."""
        return "\n".join(message.plain for message in self.messages) or self.text

    @property
    def conversation(self) -> list[dict[str, object]] | None:
        whole = (*self.prompt.messages, *self.messages)
        return [message.turn for message in whole] if self.messages else None


def joined(episodes: Sequence[Episode]) -> Sampled:
    """One batch on the host, with a row for each episode."""
    sequences = from_tokens([e.prompt.tokens for e in episodes], [e.tokens for e in episodes])
    turns, mask_BT = [turn for one in episodes for turn in one.turns], sequences.mask_BT
    if len(turns) > len(episodes):
        sequences = replace(sequences, observations=tuple(map(_observations, episodes)))
    entropies = [turn.entropy for turn in turns if turn.entropy is not None]
    return Sampled(
        sequences,
        by_token([turn.logprobs for turn in turns], mask_BT),
        by_token(entropies, mask_BT) if entropies else None,
        torch.tensor([one.ended for one in episodes]),
    )


def _observations(episode: Episode) -> tuple[tuple[int, Tokens], ...]:
    ends = accumulate(len(turn.tokens) for turn in episode.turns[:-1])
    return tuple((end, turn.answered) for end, turn in zip(ends, episode.turns, strict=False))
