"""Turns examples into one model's prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from trainer.data.config import DataConfig
from trainer.data.examples import Example, Message, Prompt, StoredResponse
from trainer.data.hub import first_line
from trainer.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_STORED_RESPONSES = (
    "rollout.engine=replay needs stored responses, and the training data has none: add a "
    "`response` column, or `chosen` and `rejected`, or set data.response_column"
)


def apply_template(
    tokenizer: "PreTrainedTokenizerBase", messages: Sequence[Message], *, open_turn: bool
) -> str:
    """`open_turn` ends the text where the assistant is to begin."""
    turns = [{"role": message.role, "content": message.content} for message in messages]
    return str(
        tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=open_turn)
    )


@dataclass(frozen=True)
class Encoder:
    tokenizer: "PreTrainedTokenizerBase"
    config: DataConfig

    def prompts(self, examples: Sequence[Example], label: str) -> tuple[list[Prompt], list[str]]:
        """The prompts that fit, and a notice of those that did not."""
        if not examples:
            return [], []
        templated = self.config.chat_template and bool(self.tokenizer.chat_template)
        texts = [self._render(example, templated) for example in examples]
        # A template writes its own start token; adding another would double it.
        encoded = self.tokenizer(texts, add_special_tokens=not templated, verbose=False).input_ids
        limit, prompts, long = self.config.max_prompt_tokens, [], []
        for example, text, tokens in zip(examples, texts, encoded, strict=True):
            if not tokens:
                raise InputError(f"{example.origin}: the tokenizer finds no tokens in the prompt")
            if len(tokens) > limit:
                long.append(f"{example.origin}, with {len(tokens)}")
                if self.config.long_prompts != "truncate":
                    continue
                tokens = tokens[-limit:]
                text = str(self.tokenizer.decode(tokens))
            values = {field.name: getattr(example, field.name) for field in fields(Example)}
            prompts.append(Prompt(**values, text=text, tokens=tuple(tokens)))
        if not long:
            return prompts, []
        found = (
            f"{len(long)} of {len(examples)} {label} prompts longer than "
            f"data.max_prompt_tokens={limit} (first: {long[0]})"
        )
        if self.config.long_prompts == "error" or not prompts:
            raise InputError(f"found {found}; raise the limit, or set data.long_prompts=truncate")
        verb = "Kept only the end of" if self.config.long_prompts == "truncate" else "Left out"
        return prompts, [f"{verb} {found}."]

    def for_replay(
        self, prompts: Sequence[Prompt], max_tokens: int
    ) -> tuple[list[Prompt], list[str]]:
        """The prompts that have stored responses, with those tokenized."""
        kept = self._with_tokens([prompt for prompt in prompts if prompt.stored], max_tokens)
        if not kept:
            raise InputError(NO_STORED_RESPONSES)
        notices = []
        if len(kept) < len(prompts):
            notices.append(f"Left out {len(prompts) - len(kept)} prompts with no stored response.")
        if cut := sum(len(r.tokens) == max_tokens and not r.ended for p in kept for r in p.stored):
            notices.append(
                f"Cut {cut} stored responses at rollout.max_response_tokens={max_tokens}."
            )
        return kept, notices

    def for_evaluation(self, prompts: Sequence[Prompt], max_tokens: int) -> list[Prompt]:
        """Held-out responses are only text to measure perplexity on."""
        bare = [
            replace(p, stored=tuple(replace(r, logprobs=None) for r in p.stored)) for p in prompts
        ]
        return self._with_tokens(bare, max_tokens)

    def _with_tokens(self, prompts: Sequence[Prompt], max_tokens: int) -> list[Prompt]:
        texts = list({response.text for prompt in prompts for response in prompt.stored})
        if not texts:
            return list(prompts)
        encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        tokens, end = dict(zip(texts, encoded, strict=True)), self.tokenizer.eos_token_id
        if end is None:
            raise InputError(
                "the model's tokenizer has no end-of-text token to close responses with"
            )
        return [
            replace(
                prompt,
                stored=tuple(
                    _closed(r, tokens[r.text], end, max_tokens, prompt.origin)
                    for r in prompt.stored
                ),
            )
            for prompt in prompts
        ]

    def _render(self, example: Example, templated: bool) -> str:
        system = self.config.system_prompt
        if system and all(message.role != "system" for message in example.messages):
            example = replace(example, messages=(Message("system", system), *example.messages))
        if not templated:
            return example.plain
        try:
            return apply_template(self.tokenizer, example.messages, open_turn=True)
        except Exception as error:  # A template is the model's own code, and raises what it likes.
            cause = f"the model's chat template refuses this prompt: {first_line(error)}"
            raise InputError(f"{example.origin}: {cause}") from None


def _closed(
    response: StoredResponse, tokens: list[int], end: int, max_tokens: int, origin: str
) -> StoredResponse:
    logprobs = response.logprobs
    # Log-probabilities that stop short of end-of-text say that it was never sampled.
    if tokens[-1:] != [end] and not (logprobs and len(logprobs) == len(tokens)):
        tokens = [*tokens, end]
    if logprobs and len(logprobs) != len(tokens):
        raise InputError(
            f"{origin}: {len(logprobs)} log-probabilities for a response of {len(tokens)} tokens, "
            "end-of-text included; if another tokenizer made them, remove the column"
        )
    kept = tuple(tokens[:max_tokens])
    return StoredResponse(
        response.text, response.score, logprobs and logprobs[:max_tokens], kept, kept[-1] == end
    )
