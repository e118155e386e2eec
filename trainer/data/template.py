"""A model's chat template, and how it opens and ends the assistant's turn."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trainer.data.examples import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ASKED, _SAID = Message("user", "\ue000"), Message("assistant", "\ue001")
"""Private-use characters, which no template holds."""


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: "PreTrainedTokenizerBase"
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def source(self) -> str:
        """Empty for a model without a template."""
        return str(self.arguments.get("chat_template") or self.tokenizer.chat_template or "")

    def prompt(self, messages: Sequence[Message], **more: Any) -> str:
        """Ends where the assistant is to begin, or to go on if the last message is its own."""
        begun = messages[-1].role == "assistant" and "tool_calls" not in messages[-1].turn
        return self.render(
            messages, add_generation_prompt=not begun, continue_final_message=begun, **more
        )

    def render(self, messages: Sequence[Message], **more: Any) -> str:
        turns, arguments = [message.turn for message in messages], {**self.arguments, **more}
        return str(self.tokenizer.apply_chat_template(turns, tokenize=False, **arguments))

    def is_applied(self, text: str) -> bool:
        """Whether `text` already passes from the user's turn to the assistant's."""
        return bool(self._handover and self._handover.search(text))

    @cached_property
    def closing(self) -> str:
        """What follows the assistant's last words."""
        return self._after(_SAID, [_ASKED, _SAID])

    @cached_property
    def turn_end(self) -> int | None:
        """The token that ends the assistant's turn. A base model's end-of-text is often another."""
        added = self.tokenizer.get_added_vocab()
        found = [text for text in added if text.strip() and self.closing.lstrip().startswith(text)]
        return added[max(found, key=len)] if found else None

    @cached_property
    def _handover(self) -> re.Pattern[str] | None:
        # What only the newest turn gets, such as `<think>`, is left out.
        newest = self._after(_ASKED, [_ASKED], add_generation_prompt=True)
        earlier = self._after(_ASKED, [_ASKED, _SAID, Message("user", "?")])
        words = os.path.commonprefix([newest, earlier]).split()  # noqa: RUF071 - not paths
        is_distinct = any(map(str.isalpha, "".join(words)))
        return re.compile(r"\s*".join(map(re.escape, words))) if is_distinct else None

    def _after(self, message: Message, messages: Sequence[Message], **more: Any) -> str:
        try:
            return self.render(messages, **more).partition(message.content)[2]
        except Exception:  # There is none, or it is the model's own code and raises what it likes.
            return ""
