"""Plays episodes side by side: all speak, all are answered, and those that go on speak again."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainer.config import TrainerConfig
from trainer.data.examples import Message, Played, Prompt
from trainer.episodes.episode import Episode, Turn
from trainer.episodes.host import Offer, Reply, failure
from trainer.episodes.stage import SEATS, Lost, Stage
from trainer.inputs.setup import Setup
from trainer.sequences import Tokens

Speak = Callable[[Mapping[int, Episode], int], Sequence[Turn]]
"""The next turn of each episode, of at most that many tokens. The episodes are under their rows."""


def play(
    config: TrainerConfig,
    setup: Setup,
    prompts: Sequence[Prompt],
    speak: Speak,
    most_turns: Sequence[int] = (),
) -> list[Episode]:
    """An episode for each prompt, not yet scored. `most_turns` may end each one sooner."""
    episodes = list(map(Episode, prompts))
    if setup.stage is None:
        _take_turns(config, setup, dict(enumerate(episodes)), speak)
        return episodes
    for start in range(0, len(episodes), SEATS):
        seated = dict(enumerate(episodes[start : start + SEATS], start))
        _Round(config, setup, setup.stage, seated, most_turns).play(speak)
    return episodes


def _take_turns(
    config: TrainerConfig, setup: Setup, episodes: Mapping[int, Episode], speak: Speak
) -> None:
    rooms = [_room(config, one) for one in episodes.values()]
    spoken = speak(episodes, max(rooms)) if rooms else []
    turns = [turn.within(room) for turn, room in zip(spoken, rooms, strict=True)]
    texts = setup.decode([turn.tokens for turn in turns])
    for episode, turn, text in zip(episodes.values(), turns, texts, strict=True):
        turn.text = text
        episode.turns.append(turn)


def _room(config: TrainerConfig, episode: Episode) -> int:
    return min(config.rollout.turn_tokens, config.rollout.max_response_tokens - len(episode.tokens))


class _Round:
    """As many episodes as there are seats, from their first word to their last."""

    def __init__(
        self,
        config: TrainerConfig,
        setup: Setup,
        stage: Stage,
        episodes: Mapping[int, Episode],
        most_turns: Sequence[int],
    ) -> None:
        self._config, self._setup, self._stage, self._chat = config, setup, stage, setup.chat
        self._episodes, self._most_turns = episodes, most_turns
        size = min(config.episode_tokens, setup.chat.encoder.context or config.episode_tokens)
        self._longest = size - config.rollout.turn_tokens
        """The longest context that leaves room for a whole turn."""

    def play(self, speak: Speak) -> None:
        self._open()
        live = self._episodes  # One that is lost already still speaks once, to fill its row.
        while live:
            _take_turns(self._config, self._setup, live, speak)
            requests = {row: self._request(one) for row, one in live.items()}
            answers = self._ask(
                {row: one for row, one in requests.items() if isinstance(one, tuple)}
            )
            answers |= {row: one for row, one in requests.items() if isinstance(one, list)}
            live = {row: live[row] for row in sorted(answers) if self._goes_on(row, answers[row])}
        keep = self._setup.reward.reads_environments or bool(self._setup.monitor)
        sound = [row for row, one in self._episodes.items() if not one.lost]
        ends = self._ask(dict.fromkeys(sound, ("finish", keep))) if self._stage.environment else {}
        for row in sound:
            self._close(self._episodes[row], ends.get(row, (None, b"")))

    def _open(self) -> None:
        requests = {}
        for row, episode in self._episodes.items():
            prompt, name = episode.prompt, self._name(episode)
            columns = {
                key: value for key, value in prompt.row.items() if not name or key != "environment"
            }
            # The episodes of one prompt meet the same world, and a held-out prompt always does.
            seed = zlib.crc32(
                f"{prompt.key} {prompt.asked_at and prompt.asked_at.global_step}".encode()
            )
            requests[row] = "reset", name, columns, seed
        opened: dict[tuple[int, str], Prompt] = {}
        for row, answer in self._ask(requests).items():
            episode = self._episodes[row]
            if isinstance(answer, Lost):
                episode.lost = f"{answer.reason} in `reset`"
                continue
            if (key := (id(episode.prompt), answer.text)) not in opened:
                schemas = self._offer(episode).schemas
                opened[key] = self._chat.opened(episode.prompt, answer.text, schemas)
            if (length := len(opened[key].tokens)) > self._longest:
                episode.lost = (
                    f"opened with {length} tokens, and only {self._longest} leave room for a turn; "
                    "raise data.max_prompt_tokens, or lower rollout.max_turn_tokens"
                )
            elif length:
                episode.prompt = opened[key]

    def _request(self, episode: Episode) -> tuple[Any, ...] | list[Reply] | None:
        """What the newest turn asks of the stage; or its answer, if that is known; or nothing."""
        turn, message = episode.turns[-1], Message("assistant", episode.turns[-1].text)
        offer, malformed = self._offer(episode), None
        if offer.schemas:
            try:
                context = episode.context[: -len(turn.tokens)]
                message = self._chat.message(turn.tokens, turn.text, context)
            except ValueError as error:
                malformed = failure(f"The tool call is malformed: {error}")
        episode.messages.append(message)
        calls = _calls(message)
        turn.calls = len(calls) + bool(malformed)
        turn.void = not calls and (bool(malformed) or not turn.ended or not turn.text.strip())
        if episode.lost:
            return None
        if malformed:
            return [malformed]
        turn.steps = offer.steps and not calls
        return ("call", calls) if calls else ("step", turn.text) if turn.steps else None

    def _goes_on(self, row: int, answer: list[Reply] | Lost) -> bool:
        episode, rollout = self._episodes[row], self._config.rollout
        turn, names = episode.turns[-1], [name for name, _ in _calls(episode.messages[-1])]
        if isinstance(answer, Lost):
            if self._stage.environment:
                turn.errors, episode.lost = max(turn.calls, 1), answer.reason
                return False
            answer = [failure(f"The tool {answer.reason}")] * turn.calls  # No state was lost.
        turn.errors = sum(reply.failed for reply in answer)
        tools: Sequence[str | None] = names or (["unknown"] if turn.calls else [None])
        observed = list(map(self._chat.observation, (reply.text for reply in answer), tools))
        episode.messages += observed
        scripted = self._most_turns and len(episode.turns) == self._most_turns[row]
        if answer[-1].done or scripted:
            return False
        episode.out_of_turns = len(episode.turns) == rollout.max_turns
        if episode.out_of_turns:
            return False
        between: Tokens = self._chat.between(turn.tokens[-1], observed)
        too_long = len(episode.context) + len(between) > self._longest
        episode.out_of_room = too_long or not _room(self._config, episode)
        turn.answered = () if episode.out_of_room else between
        return not episode.out_of_room

    def _close(self, episode: Episode, end: tuple[float | None, bytes] | Lost) -> None:
        if isinstance(end, Lost):
            episode.lost = end.reason
            return
        # A reward that reads the last message must find the model's, and not a tool's result.
        last = max(at for at, one in enumerate(episode.messages) if one.role == "assistant")
        tokens = episode.context[len(episode.prompt.tokens) :]
        played = Played(tuple(episode.messages[: last + 1]), tokens, *end)
        episode.prompt = replace(episode.prompt, played=played)

    def _ask(self, requests: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        seated = {row % SEATS: request for row, request in requests.items()}
        answers = self._stage.ask(seated, self._config.reward.timeout_s)
        return {row: answers[row % SEATS] for row in requests}

    def _name(self, episode: Episode) -> str:
        return "" if "" in self._stage.offers else str(episode.prompt.row.get("environment"))

    def _offer(self, episode: Episode) -> Offer:
        return self._stage.offers[self._name(episode)]


def _calls(message: Message) -> list[tuple[str, Mapping[str, object]]]:
    functions = (call["function"] for call in message.turn.get("tool_calls", ()))
    return [(function["name"], function["arguments"]) for function in functions]
