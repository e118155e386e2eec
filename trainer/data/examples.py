"""What a data set holds, before and after a tokenizer has seen it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A response that came with the data. In a pair without scores, chosen is 1 and rejected 0."""

    text: str
    score: float | None = None
    logprobs: tuple[float, ...] | None = None
    """Under the policy that wrote it: one for each of `tokens`, once those are filled in."""
    tokens: tuple[int, ...] = ()
    """Filled in for replay. Never empty then, and the last is end-of-text if `ended`."""
    ended: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Example:
    """One prompt as the user wrote it, with what a reward needs to know about it."""

    messages: tuple[Message, ...]
    """A prompt given as plain text is one message from the user."""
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

    @property
    def plain(self) -> str:
        """The prompt for a model without a chat template."""
        if len(self.messages) == 1:
            return self.messages[0].content
        turns = [f"{message.role.capitalize()}: {message.content}" for message in self.messages]
        return "\n\n".join([*turns, "Assistant:"])

    @property
    def key(self) -> str:
        """Equal for prompts that differ only in spacing or letter case."""
        return " ".join(self.plain.split()).casefold()


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt(Example):
    """An example as one model reads it."""

    text: str
    """After the chat template."""
    tokens: tuple[int, ...]


def answer_text(truth: object) -> str:
    """One gap or fraction in a table's column turns its 72 into 72.0, which no model writes."""
    return str(int(truth) if isinstance(truth, float) and truth.is_integer() else truth)
