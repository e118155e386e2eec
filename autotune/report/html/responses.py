"""A run's training responses, cut to the room that the page has for them."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.process.redaction import hide
from autotune.report import text
from autotune.store.run_records import Rollout
from trainer.data.examples import Message

_SHORTEST_TEXT, _LONGEST_TEXT = 240, 4000
_OTHER_BYTES, _COMPONENT_BYTES = 130, 30
_LONGEST_SECRET = 200


@dataclass(frozen=True)
class Responses:
    shown: list[Rollout]
    recorded: int


def responses_of(rollouts: Sequence[Rollout], troubles: Collection[int], room: int) -> Responses:
    """Whole steps, in about `room` bytes: the ends, the `troubles`, then ever more between."""
    by_step: dict[int, list[Rollout]] = {}
    for rollout in rollouts:
        by_step.setdefault(rollout.step, []).append(rollout)
    steps = sorted(by_step)
    # The more often 2 divides a place, the sooner it comes, so any first few are evenly spread.
    spread = [steps[at] for at in sorted(range(1, len(steps)), key=lambda at: -(at & -at))]
    troubled = [step for step in spread if step in troubles]
    longest = min(max(room // max(2 * len(rollouts), 1), _SHORTEST_TEXT), _LONGEST_TEXT)
    shown: list[Rollout] = []
    for step in dict.fromkeys([*steps[-1:], *steps[:1], *troubled, *spread]):
        for one in by_step[step]:
            prompt, response = clip(one.prompt, longest), clip(one.response, longest)
            turns = [_turn(message, longest) for message in one.messages or ()]
            update = {"prompt": prompt, "response": response, "messages": turns or None}
            shown.append(one.model_copy(update=update))
            room -= len((prompt + response + str(turns or "")).encode())
            room -= _OTHER_BYTES + _COMPONENT_BYTES * len(one.components)
        if room <= 0:
            break
    return Responses(sorted(shown, key=lambda one: one.step), len(rollouts))


def _turn(turn: Mapping[str, Any], longest: int) -> dict[str, str]:
    said = Message(turn["role"], turn["content"], json.dumps(turn)).said
    whole = "\n".join(filter(None, (turn.get("reasoning_content"), said)))
    return {"role": clip(turn["role"], _SHORTEST_TEXT), "content": clip(whole, longest)}


def clip(whole: str, most_bytes: int) -> str:
    """Without secrets. They are hidden before the last cut, which might leave half of one."""
    return cut(hide(cut(whole, most_bytes + 2 * _LONGEST_SECRET)), most_bytes)


def cut(whole: str, most_bytes: int) -> str:
    """The middle goes, since a prompt's question and a response's answer come last."""
    data = text.printable(whole).encode()
    if len(data) > most_bytes:
        data = data[: most_bytes // 2] + " […] ".encode() + data[-most_bytes // 2 :]
    return data.decode(errors="ignore")
