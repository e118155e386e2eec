"""What a reward model reads: the same text when it is trained and when it scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.data.examples import Example, Message
from trainer.data.template import ChatTemplate
from trainer.sequences import Tokens

_DEFAULT_MAX_TOKENS = 4096


@dataclass(frozen=True)
class ClassifierInput:
    tokenizer: PreTrainedTokenizerBase
    max_tokens: int

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def text(self, prompt: Example, response: str) -> str:
        turns, template = list(prompt.messages), self._template
        if len(turns) == 1 and template.is_applied(prompt.plain):
            return prompt.plain + response + template.closing
        if template.source:
            begun = turns.pop().content if turns[-1].role == "assistant" else ""
            return template.render([*turns, Message("assistant", begun + response)])
        glued = response[:1].isalnum() and not prompt.plain[-1:].isspace()
        return prompt.plain + " " * glued + response

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        own_marks = bool(self.tokenizer.chat_template)
        encoded = self.tokenizer(list(texts), add_special_tokens=not own_marks, verbose=False)
        return list(encoded.input_ids)

    def rows(self, texts: Sequence[str]) -> list[Tokens]:
        """Long texts lose their start: cut from the end, every response would score the same."""
        starts = (self.tokenizer.cls_token_id, self.tokenizer.bos_token_id)
        rows = []
        for tokens in self.encode(texts):
            if (excess := len(tokens) - self.max_tokens) > 0:
                kept = int(tokens[0] in starts)
                del tokens[kept : kept + excess]
            rows.append(tuple(tokens))
        return rows


def token_limit(
    tokenizer: PreTrainedTokenizerBase, config: PretrainedConfig, wanted: int | None
) -> int:
    """`wanted`, within what the model can read. A tokenizer with no limit states a huge one."""
    own = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0) or 10**30)
    return int(min(own, wanted or (own if own < 10**9 else _DEFAULT_MAX_TOKENS)))
