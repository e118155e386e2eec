"""What a data set holds, before and after a tokenizer has seen it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

GSM8K, RAW_GSM8K = "openai/gsm8k", "gsm8k_flexible"
"""The `data_source` of rows in GSM8K's form, whose prompts do and do not ask for `####`."""
GSM8K_INSTRUCTION = ' Let\'s think step by step and output the final answer after "####".'
"""The words that verl's GSM8K files add."""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    fields: str = ""
    """Whatever else a chat template may read, such as `tool_calls`, as JSON."""

    @property
    def turn(self) -> dict[str, Any]:
        """As transformers and TRL take it."""
        turn = {"role": self.role, "content": self.content}
        return turn | json.loads(self.fields) if self.fields else turn

    @property
    def said(self) -> str:
        """For people to read, with each call as `name(arguments)`."""
        functions = (call.get("function", call) for call in self.turn.get("tool_calls") or ())
        calls = (
            f"{one.get('name')}({json.dumps(one.get('arguments', {}), ensure_ascii=False)})"
            for one in functions
        )
        return " ".join(filter(None, (self.content, *calls)))

    @property
    def plain(self) -> str:
        return (
            f"{self.role.capitalize()}: {self.said}" if self.said else f"{self.role.capitalize()}:"
        )


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A response that came with the data. In a pair without scores, chosen is 1 and rejected 0."""

    text: str
    score: float | None = None
    logprobs: tuple[float, ...] | None = None
    """Under the policy that wrote it: one for each of `tokens`, once those are filled in."""
    tokens: tuple[int, ...] = ()
    """Filled in for replay. Never empty then, and the last is a stop token if `ended`."""
    ended: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Example:
    """One prompt as the user wrote it, with what a reward needs to know about it."""

    messages: tuple[Message, ...]
    """A prompt given as plain text is one message from the user. A last message from the
    assistant is the start of the response, which the model goes on from."""
    origin: str
    """Where it came from, such as `train.csv:12`."""
    ground_truth: object = None
    data_source: str = ""
    extra_info: Mapping[str, object] = field(default_factory=dict)
    stored: tuple[StoredResponse, ...] = ()
    columns: Mapping[str, object] = field(default_factory=dict)
    """The whole row under its own headings, for reward functions in TRL's signature."""
    chat: bool = False
    """Whether the data gave the prompt as messages, and not as text."""
    held_out_set: str = ""
    """The name of its validation or test set, where there are several."""
    tools: str = ""
    """The schemas of the tools that the prompt offers, as JSON."""
    transcript: str = ""
    """The prompt as it was written, if `messages` were parsed out of text."""
    setting: str = ""
    """For an environment, a digest of the columns: many rows may share one opening prompt."""

    @property
    def row(self) -> dict[str, object]:
        """What an environment gets. A built-in task has no columns of its own."""
        truth = {} if self.ground_truth is None else {"answer": self.ground_truth}
        return {**self.columns} or {"prompt": self.plain, **truth}

    @property
    def plain(self) -> str:
        """The prompt for a model without a chat template."""
        if len(self.messages) == 1:
            return self.messages[0].content
        opening = [] if self.messages[-1].role == "assistant" else ["Assistant:"]
        return "\n\n".join([*(message.plain for message in self.messages), *opening])

    @property
    def key(self) -> str:
        """Equal for prompts that ask the same: spacing, letter case and a prefill do not count."""
        asked, last = self, self.messages[-1]
        if last.role == "assistant" and len(self.messages) > 1:
            asked = replace(self, messages=self.messages[:-1])
        elif self.data_source == RAW_GSM8K:  # One question, whether its file is raw or verl's.
            last = Message(last.role, last.content + GSM8K_INSTRUCTION)
            asked = replace(self, messages=(*self.messages[:-1], last))
        return " ".join(asked.plain.split()).casefold() + self.setting


@dataclass(frozen=True, slots=True)
class TrainerState:
    """What reward functions read of transformers' class of this name."""

    global_step: int
    max_steps: int
    steps_per_epoch: int

    @property
    def epoch(self) -> float:
        return self.global_step / self.steps_per_epoch


@dataclass(frozen=True, slots=True)
class Played:
    """What rewards may know of an episode, besides its last turn."""

    messages: tuple[Message, ...]
    """From the model's first turn to its last."""
    tokens: tuple[int, ...]
    reward: float | None
    """The environment's own."""
    environment: bytes
    """A copy of it as it ended, if a reward function may want one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt(Example):
    """An example as one model reads it."""

    text: str
    """After the chat template."""
    tokens: tuple[int, ...]
    asked_at: TrainerState | None = None
    """Set in a training batch, so that a response gets the same reward when it is scored again."""
    played: Played | None = None


def answer_text(truth: object) -> str:
    """One gap or fraction in a table's column turns its 72 into 72.0, which no model writes."""
    return str(int(truth) if isinstance(truth, float) and truth.is_integer() else truth)
