"""Finds the prompt, the ground truth and stored responses in a row, by their usual names."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from trainer.data.cells import unpacked
from trainer.data.config import DataConfig, EnvironmentData
from trainer.data.dialogues import (
    BadRow,
    as_json,
    checked_text,
    from_transcript,
    is_transcript,
    split_pair,
    to_messages,
)
from trainer.data.examples import (
    GSM8K,
    GSM8K_INSTRUCTION,
    RAW_GSM8K,
    Example,
    Message,
    StoredResponse,
)
from trainer.data.rows import DataRow
from trainer.data.tables import column_name, parse_number
from trainer.errors import InputError

PROMPT = (
    *("prompt", "question", "problem", "instruction", "query", "input"),
    *("messages", "conversations", "conversation", "prompts", "questions", "text"),
)
ANSWER = (
    *("ground_truth", "answer", "final_answer", "answers", "target", "expected"),
    *("expected_answer", "reference", "solution", "label"),
)
_PREFILLED = ("prompt", "prompts")
"""As in TRL, these may end in the start of a response. Others hold whole conversations."""
RESPONSE = ("response", "completion", "output", "generation")
_MEDIA = ("images", "image", "videos", "video", "audios", "audio")
_RESPONSE_LISTS = ("responses", "completions")
SCORE = ("score", "scores", "reward", "rewards", "is_correct")
LOGPROBS = ("logprobs", "log_probs", "response_logprobs", "rollout_log_probs", "old_log_probs")
_KNOWN = frozenset(
    (*PROMPT, *ANSWER, *RESPONSE, *_RESPONSE_LISTS, *SCORE, "chosen", "rejected", "data_source")
)

_GSM8K_ANSWER = re.compile(r"\S\s*\n?#### (-?[\d.,]+)\s*$")
_MESSAGES = re.compile(
    r"""\[\s*\{\s*["'](role|content|from|(name|value)["'].*?["'](role|from))["']""",
    re.IGNORECASE | re.DOTALL,
)
_name = lru_cache(maxsize=1024)(column_name)


class Headings:
    """Tests of a cell's text, by which a table's header is found and its columns are read."""

    def __init__(self, config: DataConfig) -> None:
        prompt, answer = config.prompt_column, config.answer_column
        self.is_known = _among(*_KNOWN, prompt, answer, config.response_column)
        self.is_prompt = _among(prompt) if prompt else _among(*PROMPT, "chosen")
        self.is_answer = _among(*ANSWER, "reward_model.ground_truth", answer)


def _among(*names: str | None) -> Callable[[str], bool]:
    accepted = {_name(name) for name in names if name}
    return lambda written: column_name(written) in accepted


def to_example(row: DataRow, config: DataConfig) -> Example:
    """Raises `BadRow`. Columns that mean nothing here go into `extra_info`."""
    if row.problem:
        raise BadRow(row.problem)
    _refuse_unsupported(row)
    columns = _Columns(row.fields, row.padded)
    messages, stored = _dialogue(columns, config)
    truth = _ground_truth(columns, config)
    source = str(columns.take(("data_source",)) or "")
    if isinstance(truth, str) and len(messages) == 1 and (raw := _GSM8K_ANSWER.search(truth)):
        question = messages[0].content
        if row.origin.startswith((f"{GSM8K}:", f"{GSM8K}@")):
            messages = (Message("user", question := question + GSM8K_INSTRUCTION),)
        truth = re.sub(r",(?=\d{3})", "", raw[1])
        source = source or (GSM8K if "####" in question else RAW_GSM8K)
    system = columns.take(("system", "system_prompt"))
    if isinstance(system, str) and messages[0].role != "system":
        messages = (Message("system", system), *messages)
    given = unpacked(columns.take(("extra_info",)))
    extra = {**columns.left(), **given} if isinstance(given, dict) else columns.left()
    written = columns.transcript
    return Example(
        messages=messages,
        origin=row.origin,
        ground_truth=truth,
        data_source=source,
        extra_info=extra,
        stored=stored,
        columns=row.as_written or row.fields,
        chat=columns.chat or len(messages) > 1,
        tools=_tools(row),
        setting=_digest(row) if isinstance(config, EnvironmentData) else "",
        transcript=written if written and from_transcript(written) == messages else "",
    )


def _digest(row: DataRow) -> str:
    cells = repr(sorted((name, repr(value)) for name, value in row.fields.items()))
    return hashlib.blake2b(cells.encode(errors="replace"), digest_size=8).hexdigest()


def _tools(row: DataRow) -> str:
    """A column `tools` that holds anything but schemas is only the reward's business."""
    tools = unpacked(row.fields.get("tools"))
    return as_json(tools, row.padded) if isinstance(tools, list) and _is_messages(tools) else ""


def _refuse_unsupported(row: DataRow) -> None:
    """Training on the bare text of such a row would look fine, and be another experiment."""
    if media := [
        name
        for name in _MEDIA
        if isinstance(row.fields.get(name), list | dict) and row.fields[name]
    ]:
        raise InputError(
            f"{row.origin}: the row has `{media[0]}`, and our trainer learns from text only. Run "
            "verl on this data under `command:` (docs/other-trainers.md)."
        )


class _Columns:
    """A row's cells, each handed out once."""

    def __init__(self, fields: Mapping[str, object], padded: bool = False) -> None:
        self._fields, self.padded = fields, padded
        self._written = {_name(name): name for name in fields}
        self._filled = {_name(name): name for name, value in fields.items() if not _is_blank(value)}
        self.chat = False
        """Whether the prompt turned out to be a list of messages."""
        self.transcript = ""

    def has(self, name: str) -> bool:
        return name in self._written

    def first(self, names: Sequence[str], by_hand: str | None = None) -> str | None:
        """The first of `names` that is filled in. A table joined from several has many blanks."""
        if by_hand and not self.has(_name(by_hand)):
            raise BadRow(f"no column `{by_hand}`; {self.describe()}")
        return next(filter(self._filled.get, [_name(by_hand)] if by_hand else names), None)

    def take(self, names: Sequence[str], by_hand: str | None = None) -> object:
        if (name := self.first(names, by_hand)) is None:
            return None
        del self._written[name]
        value = self._fields[self._filled.pop(name)]
        return checked_text(value) if isinstance(value, str) else value

    def left(self) -> dict[str, object]:
        return {name: self._fields[name] for name in self._written.values()}

    def describe(self) -> str:
        return "the columns are " + (", ".join(f"`{name[:40]}`" for name in self._fields) or "none")


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _dialogue(
    columns: _Columns, config: DataConfig
) -> tuple[tuple[Message, ...], tuple[StoredResponse, ...]]:
    named = config.prompt_column is not None or any(map(columns.has, PROMPT))
    column = columns.first(PROMPT, config.prompt_column)
    alpaca = column == "instruction" and config.prompt_column is None
    messages = _prompt(columns, column, alpaca) if column else ()
    if columns.first(("chosen", "rejected")):
        return _pair(columns, messages)
    if isinstance(config, EnvironmentData) and not any(one.content for one in messages):
        return messages or (Message("user", ""),), ()
    if not (named or columns.has("chosen")):
        raise BadRow(
            f"no prompt: {columns.describe()}; name one `prompt`, or set data.prompt_column"
        )
    several = columns.first(_RESPONSE_LISTS) and config.response_column is None
    response = columns.take((*_RESPONSE_LISTS, *RESPONSE), config.response_column)
    response = unpacked(response) if several else unpacked_messages(response)
    prefilled = column in _PREFILLED and not (response is None and columns.first(SCORE + LOGPROBS))
    if len(messages) > 1 and messages[-1].role == "assistant" and not prefilled:
        messages, response = messages[:-1], response or messages[-1].content
    if not any(message.content.strip() for message in messages):
        raise BadRow("the prompt is empty")
    return messages, _graded(columns) if response is None else _responses(columns, response)


def _prompt(columns: _Columns, column: str, alpaca: bool) -> tuple[Message, ...]:
    value = unpacked_messages(columns.take((column,)))
    if isinstance(value, list):
        columns.chat = True
        return to_messages(value, columns.padded)
    if not isinstance(value, str | int | float):
        raise BadRow("the prompt must be text, or a list of messages")
    text = str(value)
    if alpaca and (more := columns.take(("input",))):
        text = f"{text}\n\n{more}"
    columns.transcript = text if is_transcript(text) else ""
    return from_transcript(text) if columns.transcript else (Message("user", text),)


def _ground_truth(columns: _Columns, config: DataConfig) -> object:
    if config.answer_column is None and columns.has("reward_model"):
        rule = unpacked(columns.take(("reward_model",)))
        if isinstance(rule, dict) and not _is_blank(rule.get("ground_truth")):
            return rule["ground_truth"]
    return columns.take(("reward_model.ground_truth", *ANSWER), config.answer_column)


def _pair(
    columns: _Columns, messages: tuple[Message, ...]
) -> tuple[tuple[Message, ...], tuple[StoredResponse, ...]]:
    if not (columns.has("chosen") and columns.has("rejected")):
        raise BadRow(f"a pair needs both `chosen` and `rejected`; {columns.describe()}")
    chosen, rejected = (unpacked_messages(columns.take((side,))) for side in ("chosen", "rejected"))
    whole = (isinstance(chosen, str) and is_transcript(chosen)) or (
        isinstance(chosen, list) and len(chosen) > 1
    )
    if whole or not messages:
        messages, chosen, rejected = split_pair(chosen, rejected)
    stored = []
    for side, text, default in (("chosen", chosen, 1.0), ("rejected", rejected, 0.0)):
        score = _number(columns.take((f"{side}_score", f"score_{side}", f"{side}_reward")), "score")
        logprobs = _logprobs(columns.take((f"{side}_logprobs", f"{side}_log_probs")))
        stored.append(StoredResponse(_text(text), default if score is None else score, logprobs))
    return messages, tuple(stored)


def _responses(columns: _Columns, response: object) -> tuple[StoredResponse, ...]:
    score, logprobs = unpacked(columns.take(SCORE)), unpacked(columns.take(LOGPROBS))
    if not isinstance(response, list) or _is_messages(response):
        return (StoredResponse(_text(response), _number(score, "score"), _logprobs(logprobs)),)
    blank = [None] * len(response)
    scores, rows = blank if score is None else score, logprobs or blank
    if not (isinstance(scores, list) and isinstance(rows, list)) or not (
        len(scores) == len(rows) == len(response)
    ):
        raise BadRow(
            f"{len(response)} responses need as many scores and lists of log-probabilities"
        )
    return tuple(
        StoredResponse(_text(text), _number(one, "score"), _logprobs(row))
        for text, one, row in zip(response, scores, rows, strict=True)
    )


def _graded(columns: _Columns) -> tuple[StoredResponse, ...]:
    """Responses kept a column each, such as `{"solution": …, "is_correct": …}` for each model."""
    stored = []
    for name, value in columns.left().items():
        if isinstance(value, dict) and name != "extra_info":
            inner = _Columns(value)
            text, score = inner.take((*RESPONSE, "solution", "text")), inner.take(SCORE)
            if isinstance(text, str) and score is not None:
                stored.append(StoredResponse(text, _number(score, "score")))
                columns.take((_name(name),))
    return tuple(stored)


def _is_messages(values: list[object]) -> bool:
    return bool(values) and isinstance(values[0], dict)


def _text(response: object) -> str:
    if isinstance(response, list) and _is_messages(response):
        return to_messages(response)[-1].content
    if isinstance(response, list | dict):
        raise BadRow("a response must be text")
    return "" if response is None else str(response)


def _number(value: object, what: str) -> float | None:
    if value is None:
        return None
    try:
        flag = {"true": 1.0, "false": 0.0}.get(str(value).strip().lower())
        number = parse_number(str(value)) if flag is None else flag
    except ValueError:
        raise BadRow(
            f"the {what} {str(value)[:40]!r} is not a plain number, such as 1234.5"
        ) from None
    if not math.isfinite(number):
        raise BadRow(f"the {what} is {number}")
    return number


def _logprobs(value: object) -> tuple[float, ...] | None:
    values = unpacked(value)
    if values is None or values == []:
        return None
    if not isinstance(values, list) or not all(
        isinstance(one, int | float) and -math.inf < one <= 1e-6 for one in values
    ):
        raise BadRow(
            "log-probabilities must be a list of numbers, none above 0, one for each token"
        )
    return tuple(float(one) for one in values)


def unpacked_messages(value: object) -> object:
    """Any other text that happens to be JSON is a prompt or a response as it stands."""
    if isinstance(value, str) and _MESSAGES.match(value):
        return unpacked(value)
    return value
