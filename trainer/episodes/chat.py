"""One model's side of a conversation, in tokens: what it reads between turns, and what it says."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from trainer.data.encoding import Encoder
from trainer.data.examples import Message, Prompt
from trainer.data.hub import first_line
from trainer.data.tool_text import (
    RESULT_TAGS,
    read_calls,
    with_calls_written,
    with_tools_described,
)
from trainer.errors import InputError
from trainer.sequences import Tokens

_MARK = "Qz7Jx"
"""No template holds it, and none escapes it."""
_ASKED = Message("user", "?")


class Chat:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._tokenizer, self._template = encoder, encoder.tokenizer, encoder.template
        self._between = lru_cache(maxsize=4096)(self._tokens_between)

    def opened(self, prompt: Prompt, text: str, schemas: Sequence[object]) -> Prompt:
        """With the environment's opening words, and with the tools that the model may call."""
        *earlier, last = prompt.messages
        messages = (*earlier, replace(last, content=last.content + self._defused(text)))
        tools = json.dumps(schemas) if schemas else prompt.tools
        example = read = replace(prompt, messages=messages, tools=tools, transcript="")
        if schemas and not self._has_own_calls:
            described = with_tools_described(with_calls_written(messages), tools)
            read = replace(example, messages=described, tools="")
        whole, tokens = self.encoder.uncut(read)
        return replace(example, text=whole, tokens=tokens)

    def message(
        self, tokens: Sequence[int], text: str, context: Tokens, own: bool = False
    ) -> Message:
        """A turn with its calls. Raises `ValueError` if one is malformed."""
        try:
            if (own or self._has_own_calls) and getattr(self._tokenizer, "response_template", None):
                said: Any = self._tokenizer.parse_response(list(tokens), prefix=list(context))
            else:
                said = read_calls(text)
            for call in said.get("tool_calls") or ():
                function = call["function"]
                arguments = function.get("arguments") or {}
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                call["function"] = {"name": function["name"].strip(), "arguments": {**arguments}}
        except (TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError("a call is an object with a name and arguments") from None
        more = {
            key: value for key, value in said.items() if value and key not in ("role", "content")
        }
        return Message("assistant", said.get("content") or "", json.dumps(more) if more else "")

    def observation(self, text: str, tool: str | None) -> Message:
        """Within the limit of a prompt, and with nothing in it that could pass for a turn."""
        most = self.encoder.config.max_prompt_tokens
        if len(text.encode()) > most and len(tokens := self._encode(text)) > most:
            ends = tokens[: most // 2], tokens[len(tokens) - most // 2 :]
            text = " […] ".join(str(self._tokenizer.decode(list(end))) for end in ends)
        if tool is None:
            return Message("user", self._defused(text))
        return Message("tool", self._defused(text), json.dumps({"name": self._defused(tool)}))

    def between(self, last_token: int, observed: Sequence[Message]) -> Tokens:
        """All from one turn's last token to the next turn. A turn that was cut off is closed."""
        try:
            tokens = self._between(tuple(observed), self._has_own_calls)
        except Exception as error:  # A template is the model's own code, and raises what it likes.
            cause = f"the model's chat template refuses an observation: {first_line(error)}"
            raise InputError(cause) from None
        closed = last_token in self.encoder.stop_tokens and tokens[:1] == (last_token,)
        return tokens[closed:]

    def said(self, message: Message, prompt: Prompt) -> Tokens:
        """The tokens with which the model would say this and end its turn."""
        if not self._has_own_calls:
            (message,) = with_calls_written([message])
        if self.encoder.templated and prompt.messages[-1].role != "assistant":
            return self._as_turn(message)
        text = message.content
        # A text goes on after a space, which most tokenizers join to the word that follows.
        joins = len(self._encode(" the")) == len(self._encode("the"))
        spaced = joins and re.match(r"\w", text, re.ASCII) and re.search(r"\S\Z", prompt.text)
        return self._closed(self._encode(" " + text if spaced else text))

    def _as_turn(self, message: Message) -> Tokens:
        opening, whole = self._template.prompt([_ASKED]), self._template.render([_ASKED, message])
        shared = os.path.commonprefix([opening, whole])  # noqa: RUF071 - not paths
        return self._closed(self._encode(whole[len(shared) :]))

    def _closed(self, tokens: Tokens) -> Tokens:
        stops = self.encoder.stop_tokens
        ends = [place for place, token in enumerate(tokens) if token in stops]
        return tokens[: ends[0] + 1] if ends else (*tokens, *stops[:1])

    def _tokens_between(self, observed: tuple[Message, ...], own_calls: bool) -> Tokens:
        """From a short conversation of our own, since a template may rewrite earlier turns."""
        called = observed[0].role == "tool"
        said = (
            _call(observed[0].turn["name"]) if called and own_calls else Message("assistant", _MARK)
        )
        observed = observed if own_calls else with_calls_written(observed)
        if not self.encoder.templated:
            text = observed[0].content
            return self._encode(f"\n{text}\n" if called else text)
        tokens = self._encode(self._template.prompt([_ASKED, said, *observed]).partition(_MARK)[2])
        # The rest of that call comes first, up to the token that ends the turn.
        return tokens[len(self._closed(tokens)) - 1 :] if said.fields else tokens

    @cached_property
    def _has_own_calls(self) -> bool:
        """Whether the template offers tools, shows results, and writes calls that we can read."""
        if not self.encoder.reads("tools"):
            return False
        try:
            tokens, opening = self._as_turn(_call("f")), self._template.prompt([_ASKED])
            text = str(self._tokenizer.decode(list(tokens[:-1])))
            read = self.message(tokens, text, self._encode(opening), own=True)
            shown = self._tokens_between((Message("tool", "12345", '{"name": "f"}'),), True)
        except Exception:
            return False
        return _MARK in read.fields and "12345" in self._tokenizer.decode(list(shown))

    def _defused(self, text: str) -> str:
        """A space after a marker's first character makes ordinary text of it."""
        return self._markers.sub(r"\1 ", text)

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder
        # Some tokenizers do not mark the tokens of their turns as special.
        turns = self._tokens_between((_ASKED,), False) if self.encoder.templated else ()
        found = [str(one) for number, one in added.items() if one.special or number in turns]
        marks = [re.escape(one) for one in (*found, *RESULT_TAGS) if one.strip()]
        return re.compile(f"(?={'|'.join(marks)})(.)", re.DOTALL)

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _call(name: str) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": {"a": _MARK}}}
    return Message("assistant", "", json.dumps({"tool_calls": [call]}))
