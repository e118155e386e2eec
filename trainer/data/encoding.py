"""Turns examples into one model's prompts."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, overload

from trainer.data.compact import Examples, text_hash
from trainer.data.config import DataConfig
from trainer.data.examples import Example, Message, Prompt, StoredResponse
from trainer.data.hub import first_line
from trainer.data.template import ChatTemplate
from trainer.data.tool_text import with_calls_written, with_tools_described
from trainer.errors import InputError
from trainer.progress import tracked

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_STORED_RESPONSES = (
    "rollout.engine=replay needs stored responses, and the training data has none: add a "
    "`response` column, or `chosen` and `rejected`, or set data.response_column"
)
_PIECE = 256
"""Prompts tokenized in one call. The tokenizer's own records cost about 100 bytes a token."""
_ADDED_TOKENS = 8
"""More than any tokenizer puts around a text."""
_KEPT_PROMPTS = 8192
_FIELDS = tuple(field.name for field in fields(Example))


@dataclass(frozen=True)
class Encoder:
    tokenizer: "PreTrainedTokenizerBase"
    config: DataConfig
    context: int | None = None
    """The tokens that the model can read, prompt and response together."""
    response_tokens: int = 0
    model_stops: tuple[int, ...] = ()
    """The end-of-text tokens of the model's generation config."""

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.config.chat_template_kwargs)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """Every token that ends a response. The first is the one that a response should end in."""
        ends = [self.tokenizer.eos_token_id, *self.model_stops]
        ends.insert(0 if self.templated else len(ends), self.template.turn_end)
        return tuple(dict.fromkeys(token for token in ends if token is not None))

    @property
    def _limit(self) -> int:
        wanted = self.config.max_prompt_tokens
        return min(wanted, self.context - 1) if self.context else wanted

    @property
    def templated(self) -> bool:
        return self.config.chat_template and bool(self.template.source)

    def fitting(self, examples: Sequence[Example], label: str) -> tuple[Examples, list[str]]:
        """The examples to go on with, and notices of those that are too long. Keeps no tokens."""
        limit, rows = self._limit, Examples.of(examples)
        roomy = min(limit, self.context - self.response_tokens) if self.context else limit
        lengths = dict(self._lengths_past(roomy, rows, label))
        long = {place: length for place, length in lengths.items() if length > limit}
        truncating, notices = self.config.long_prompts == "truncate", []
        if long:
            place, length = next(iter(long.items()))
            own = limit == self.config.max_prompt_tokens
            bound = f"data.max_prompt_tokens={limit}"
            found = (
                f"{len(long)} of {len(rows)} {label} prompts "
                + (f"longer than {bound}" if own else f"past the model's context of {self.context}")
                + f" (first: {rows[place].origin}, with {length})"
            )
            if self.config.long_prompts == "error" or (len(long) == len(rows) and not truncating):
                fix = "raise the limit" if own else "use a model with a longer one"
                raise InputError(f"found {found}; {fix}, or set data.long_prompts=truncate")
            notices.append(f"{'Kept only the end of' if truncating else 'Left out'} {found}.")
        if roomy < limit and (tight := len(lengths) - (0 if truncating else len(long))):
            notices.append(
                f"{tight} {label} prompts leave less than rollout.max_response_tokens="
                f"{self.response_tokens} of the model's context of {self.context} tokens. "
                "The model was not made to write past that."
            )
        if truncating:
            for place, prompt in zip(long, self.prompts(rows.select(long)), strict=True):
                rows.readings[place] = text_hash(prompt.text + prompt.setting)
        elif long:
            rows = rows.select(place for place in range(len(rows)) if place not in long)
        return rows, notices

    def prompts(self, examples: Sequence[Example]) -> Iterator[Prompt]:
        """Each example as the model reads it. One that is too long keeps its end."""
        for start in range(0, len(examples), _PIECE):
            piece = list(examples[start : start + _PIECE])
            texts = list(map(self._render, piece))
            for example, (text, _), tokens in zip(piece, texts, self._tokens(texts), strict=True):
                if not tokens and example.setting:  # Its environment is to supply the prompt.
                    tokens = list(self.stop_tokens[:1])
                if not tokens:
                    cause = "the tokenizer finds no tokens in the prompt"
                    raise InputError(f"{example.origin}: {cause}")
                if len(tokens) > self._limit:
                    tokens = tokens[-self._limit :]
                    text = str(self.tokenizer.decode(tokens))
                values = {name: getattr(example, name) for name in _FIELDS}
                yield Prompt(**values, text=text, tokens=tuple(tokens))

    def uncut(self, example: Example) -> tuple[str, tuple[int, ...]]:
        """The text and the tokens that the model reads, however long."""
        rendered = self._render(example)
        return rendered[0], tuple(self._tokens([rendered])[0])

    def response_ids(self, responses: Sequence[str]) -> list[list[int]]:
        """TRL's `completion_ids`. They come from the text, so that equal texts score the same."""
        rows = self._tokens([(text, False) for text in responses])
        return [[*row, *self.stop_tokens[:1]][: self.response_tokens] for row in rows]

    def _lengths_past(self, most: int, rows: Examples, label: str) -> Iterator[tuple[int, int]]:
        """The place and length of each prompt with over `most` tokens. Sets `rows.readings`."""
        start = str(self.tokenizer.bos_token or "")
        doubtful: dict[int, tuple[str, bool]] = {}
        doing = f"Measuring the {label} prompts"
        for place, example in enumerate(tracked(rows, doing, "prompts", len(rows))):
            text, bare = self._render(example)
            rows.readings[place] = text_hash(text.removeprefix(start) + example.setting)
            # A token is at least a byte, so a short text is sure to fit.
            if len(text.encode()) + _ADDED_TOKENS > most:
                doubtful[place] = text, bare
            if len(doubtful) == _PIECE or (doubtful and place == len(rows) - 1):
                lengths = map(len, self._tokens(list(doubtful.values())))
                yield from (one for one in zip(doubtful, lengths, strict=True) if one[1] > most)
                doubtful = {}

    def unused_arguments(self) -> list[str]:
        """A template ignores what it does not know, so a misspelt argument would go unnoticed."""
        cause = "the chat template never reads it" if self.templated else "no template is in use"
        return [
            f"data.chat_template_kwargs.{name} has no effect: {cause}."
            for name in self.config.chat_template_kwargs
            if not self.reads(name)
        ]

    def reads(self, name: str) -> bool:
        return self.templated and (name in self.template.source or name == "chat_template")

    def _tokens(self, texts: list[tuple[str, bool]]) -> list[list[int]]:
        rows = {}
        for add in {bare for _, bare in texts}:
            alike = [text for text, bare in texts if bare == add]
            encoded = self.tokenizer(
                alike, add_special_tokens=add, return_attention_mask=False, verbose=False
            )
            rows[add] = iter(encoded.input_ids)
        return [next(rows[bare]) for _, bare in texts]

    def for_replay(self, examples: Sequence[Example]) -> tuple[list[Prompt], list[str]]:
        """The prompts that have stored responses, with those tokenized."""
        max_tokens, stored = self.response_tokens, [one for one in examples if one.stored]
        prompts = tracked(self.prompts(stored), "Tokenizing for replay", "prompts", len(stored))
        kept = list(map(self._with_tokens, prompts))
        if not kept:
            raise InputError(NO_STORED_RESPONSES)
        notices = []
        if len(kept) < len(examples):
            notices.append(f"Left out {len(examples) - len(kept)} prompts with no stored response.")
        if cut := sum(len(r.tokens) == max_tokens and not r.ended for p in kept for r in p.stored):
            notices.append(
                f"Cut {cut} stored responses at rollout.max_response_tokens={max_tokens}."
            )
        return kept, notices

    def for_evaluation(self, examples: Sequence[Example]) -> tuple[Prompt, ...]:
        """Held-out responses are only text to measure perplexity on."""
        return tuple(
            self._with_tokens(replace(p, stored=tuple(replace(r, logprobs=None) for r in p.stored)))
            for p in self.prompts(examples)
        )

    def _with_tokens(self, prompt: Prompt) -> Prompt:
        stored = tuple(self._closed(response, prompt.origin) for response in prompt.stored)
        return replace(prompt, stored=stored)

    def _closed(self, response: StoredResponse, origin: str) -> StoredResponse:
        if not (ends := self.stop_tokens):
            raise InputError("the model's tokenizer has no end-of-text token to close responses")
        (tokens,), logprobs = self._tokens([(response.text, False)]), response.logprobs
        # Log-probabilities that stop short of end-of-text say that it was never sampled.
        if not (tokens and tokens[-1] in ends) and not (logprobs and len(logprobs) == len(tokens)):
            tokens = [*tokens, ends[0]]
        if logprobs and len(logprobs) != len(tokens):
            raise InputError(
                f"{origin}: {len(logprobs)} log-probabilities for a response of {len(tokens)} "
                "tokens, end-of-text included; if another tokenizer made them, remove the column"
            )
        kept = tuple(tokens[: self.response_tokens])
        logprobs = logprobs and logprobs[: len(kept)]
        return replace(response, logprobs=logprobs, tokens=kept, ended=kept[-1] in ends)

    def _render(self, example: Example) -> tuple[str, bool]:
        """The text, and whether it is bare: a template writes its own start token."""
        system, last = self.config.system_prompt, example.messages[-1]
        if system and all(message.role != "system" for message in example.messages):
            messages = (Message("system", system), *example.messages)
            example = replace(example, messages=messages, transcript="")
        if not self.reads("tool_calls") and any(
            one.fields or one.role == "tool" for one in example.messages
        ):
            example = replace(example, messages=with_calls_written(example.messages))
        if example.tools and not self.reads("tools"):
            messages = with_tools_described(example.messages, example.tools)
            example = replace(example, messages=messages, tools="", transcript="")
        alone = all(message.role == "system" for message in example.messages[:-1])
        applied = self.templated and alone and self.template.is_applied(last.content)
        if applied and len(example.messages) > 1:
            raise InputError(
                f"{example.origin}: the prompt already has its chat template, so a system message "
                "cannot be added; put that in the prompt, or give the prompt without the template"
            )
        if applied or not self.templated:
            text, start = example.transcript or example.plain, self.tokenizer.bos_token
            return text, not (start and text.startswith(str(start)))
        try:
            tools = {"tools": json.loads(example.tools)} if example.tools else {}
            return self.template.prompt(example.messages, **tools), False
        except Exception as error:  # A template is the model's own code, and raises what it likes.
            cause = f"the model's chat template refuses this prompt: {first_line(error)}"
            raise InputError(f"{example.origin}: {cause}") from None


class Prompts(Sequence[Prompt]):
    """Training prompts, tokenized when a step asks for them."""

    def __init__(self, examples: Sequence[Example], encoder: Encoder) -> None:
        self._examples, self._encoder = examples, encoder
        self._prompt = lru_cache(_KEPT_PROMPTS)(lambda n: next(encoder.prompts([examples[n]])))

    def __len__(self) -> int:
        return len(self._examples)

    def __iter__(self) -> Iterator[Prompt]:
        return self._encoder.prompts(self._examples)

    @overload
    def __getitem__(self, place: int) -> Prompt: ...
    @overload
    def __getitem__(self, place: slice) -> "Prompts": ...
    def __getitem__(self, place: int | slice) -> "Prompt | Prompts":
        if isinstance(place, slice):
            return Prompts(self._examples[place], self._encoder)
        return self._prompt(place)
