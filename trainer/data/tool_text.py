"""Tools in plain text: the common `<tool_call>` JSON, for models that have no form of their own."""

import json
import re
from collections.abc import Sequence
from typing import Any

from trainer.data.examples import Message

RESULT_TAGS = ("<tool_response>", "</tool_response>")
_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_OFFER = (
    "You can use these tools:\n{}\n\nTo use one, write "
    '<tool_call>{{"name": NAME, "arguments": {{PARAMETER: VALUE}}}}</tool_call> and wait for its '
    "result."
)


def with_tools_described(messages: Sequence[Message], tools: str) -> tuple[Message, ...]:
    """In the first message, since not every template allows a system message."""
    schemas = (
        json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in json.loads(tools)
    )
    first, offer = messages[0], _OFFER.format("\n".join(schemas))
    parts = (first.content, offer) if first.role == "system" else (offer, first.content)
    return (Message(first.role, "\n\n".join(parts), first.fields), *messages[1:])


def with_calls_written(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Calls become the assistant's text, and a run of results one message from the user."""
    written: list[Message] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message.role == "tool":
            earlier = [written.pop().content] if before and before.role == "tool" else []
            lines = [*earlier, RESULT_TAGS[0], message.content, RESULT_TAGS[1]]
            message = Message("user", "\n".join(lines))
        elif calls := message.turn.get("tool_calls"):
            each = (json.dumps(call.get("function", call), ensure_ascii=False) for call in calls)
            lines = [message.content, *(f"<tool_call>{call}</tool_call>" for call in each)]
            message = Message(message.role, "\n".join(filter(None, lines)))
        written.append(message)
    return tuple(written)


def read_calls(text: str) -> dict[str, Any]:
    """The assistant's message that `text` spells. A call that it only thinks about is none."""
    thought, end, said = text.rpartition("</think>")
    calls = [{"type": "function", "function": json.loads(one)} for one in _CALL.findall(said)]
    content = (thought + end + _CALL.sub("", said)).strip() if calls else text
    return {"content": content, "tool_calls": calls}
