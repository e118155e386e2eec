"""Conversations in the forms that data sets use: message lists, and HH-RLHF's transcripts."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence

from trainer.data.examples import Message

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_OWN_FIELDS = ("role", "from", "content", "value")
_TURN = re.compile(r"\n\n(Human|Assistant):")
_ASSISTANT = "\n\nAssistant:"


class BadRow(ValueError):
    """One row cannot be used. The message says why, and the reader adds where."""


def checked_text(text: str) -> str:
    """With accents joined to their letters, as models write them; macOS may store them apart."""
    if text.isascii():
        return text
    if re.search("[\ud800-\udfff]", text):
        raise BadRow("the text holds half of a character (a lone surrogate escape)")
    return unicodedata.normalize("NFC", text)


def as_json(value: object, padded: bool) -> str:
    """Without the nulls of a `padded` row, which a chat template would print."""
    text = json.dumps(value, default=str)
    if padded:
        filled = json.loads(text, object_pairs_hook=lambda p: {k: v for k, v in p if v is not None})
        return json.dumps(filled)
    return text


def to_messages(turns: Sequence[object], padded: bool = False) -> tuple[Message, ...]:
    """Read `role` and `content`, or ShareGPT's `from` and `value`."""
    messages = []
    for turn in turns:
        fields = {str(k).lower(): v for k, v in turn.items()} if isinstance(turn, Mapping) else {}
        role = fields.get("role", fields.get("from"))
        content = fields.get("content", fields.get("value"))
        more = {k: v for k, v in fields.items() if k not in _OWN_FIELDS and v not in (None, "", [])}
        if not isinstance(role, str) or (content is None and "tool_calls" not in more):
            raise BadRow("each message needs a `role`, and a `content` or `tool_calls`")
        more = json.loads(as_json(more, padded)) if more else more
        if content is None and "content" in fields:
            more["content"] = None  # To a template, that is not the same as empty text.
        text = "" if content is None else checked_text(_text_of(content))
        role = _ROLES.get(role.lower(), role.lower())
        messages.append(Message(role, text, json.dumps(more) if more else ""))
    return tuple(messages)


def is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and _ASSISTANT in text


def from_transcript(text: str) -> tuple[Message, ...]:
    """The turns of a transcript, without the empty one that a prompt ends with."""
    pieces = _TURN.split("\n\n" + text.lstrip())
    messages = [
        Message("user" if speaker == "Human" else "assistant", content.strip())
        for speaker, content in zip(pieces[1::2], pieces[2::2], strict=True)
    ]
    # After another turn of the assistant's it stays, or that one would be taken for a prefill.
    opens = not messages[-1].content and messages[-2].role == "user"
    return tuple(messages[:-1] if opens else messages)


def split_pair(chosen: object, rejected: object) -> tuple[tuple[Message, ...], str, str]:
    """The shared prompt of two whole conversations, and the two responses."""
    if isinstance(chosen, list) and isinstance(rejected, list):
        first, second = to_messages(chosen), to_messages(rejected)
        if len(first) < 2 or first[:-1] != second[:-1]:
            raise BadRow("`chosen` and `rejected` must share every message but the last")
        return first[:-1], first[-1].content, second[-1].content
    if not (isinstance(chosen, str) and isinstance(rejected, str) and is_transcript(chosen)):
        raise BadRow("no prompt, and `chosen` is not a transcript of Human: and Assistant: turns")
    chosen, rejected = chosen.lstrip(), rejected.lstrip()
    # A response may itself hold "Assistant:", so the cut is the last one that both have in common.
    cut = os.path.commonprefix([chosen, rejected]).rfind(_ASSISTANT)  # noqa: RUF071 - not paths
    if cut < 0:
        raise BadRow("`chosen` and `rejected` differ before the assistant's first turn")
    end = cut + len(_ASSISTANT)
    return from_transcript(chosen[:end]), chosen[end:].strip(), rejected[end:].strip()


def _text_of(content: object) -> str:
    if isinstance(content, str | int | float):
        return str(content)
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise BadRow("a message holds something other than text")
