"""The good response that a row may hold in `data.demonstration_column`."""

import math
from collections.abc import Sequence

from trainer.data.columns import ANSWER, unpacked_messages
from trainer.data.dialogues import BadRow, checked_text, to_messages
from trainer.data.examples import Example, Message, answer_text
from trainer.data.tables import column_name
from trainer.errors import InputError
from trainer.progress import tracked


def cells(example: Example) -> dict[str, object]:
    """A built-in task and `data prepare` keep the ground truth, but not its column."""
    row = {**example.extra_info, **example.columns}
    named = {column_name(name): value for name, value in row.items()}
    return named if named.keys() & ANSWER else named | {"answer": example.ground_truth}


def demonstration(example: Example, column: str) -> tuple[Message, ...]:
    """The assistant's turns; none if the cell is empty. Raises `BadRow`."""
    value = unpacked_messages(cells(example).get(column_name(column)))
    if value is None or (isinstance(value, float) and math.isnan(value)) or value == []:
        return ()
    if isinstance(value, list | dict):
        messages = to_messages(value if isinstance(value, list) else [value], padded=True)
        # A whole conversation begins with the prompt, whose turns are not to be taught.
        asked = [one for one in example.messages if one.role != "system"]
        rest = [one for one in messages if one.role != "system"]
        repeats = [one.plain for one in rest[: len(asked)]] == [one.plain for one in asked]
        return tuple(one for one in rest[len(asked) * repeats :] if one.role == "assistant")
    text = checked_text(answer_text(value))
    return (Message("assistant", text),) if text.strip() else ()


def check_demonstrations(examples: Sequence[Example], column: str, most_turns: int) -> None:
    key, found, names = f"data.demonstration_column={column}", False, set[str]()
    for example in tracked(examples, "Checking the demonstrations", "rows", len(examples)):
        try:
            turns = demonstration(example, column)
        except BadRow:
            raise InputError(
                f"{example.origin}: {key} must hold text, or a list of messages that each have a "
                "`role` and a `content` or `tool_calls`"
            ) from None
        if len(turns) > most_turns:
            raise InputError(
                f"{example.origin}: the demonstration has {len(turns)} turns, and an episode of "
                f"this run at most {most_turns}; see rollout.tools and rollout.max_turns"
            )
        found |= bool(turns)
        names.update(() if found else cells(example))
    if not found:
        shown = ", ".join(f"`{name}`" for name in sorted(names))
        raise InputError(f"{key} is filled in no training row; the columns are {shown}")
