"""Built-in rewards that compare a response with the ground truth."""

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import cast

from trainer.data.examples import Example, answer_text
from trainer.rewards import verl_math
from trainer.rewards.config import GraderName
from trainer.rewards.reward import Detailed, ScorerResult, Unscored, quoted

_TAIL_CHARS = 300
_MARKED = re.compile(r"#### (-?[0-9.,]+)")
# A hyphen after a digit or letter is a subtraction or a dash, not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<![\w.])\.\d+)")
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_BOXED = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MATH_TIMEOUT_S = 5


def exact(response: str, truth: str) -> bool:
    return response.replace("\xa0", " ").strip() == truth.replace("\xa0", " ").strip()


def gsm8k(response: str, truth: str) -> bool:
    """verl's strict rule: the last `#### N` near the end, compared as text without commas."""
    marked = _MARKED.findall(response[-_TAIL_CHARS:])
    return bool(marked) and marked[-1].replace(",", "") == final_answer(truth)


def gsm8k_flexible(response: str, truth: str) -> bool:
    """The last number near the end, compared by value."""
    numbers = _NUMBER.findall(response[-_TAIL_CHARS:])
    try:
        return bool(numbers) and Decimal(_bare(numbers[-1])) == Decimal(final_answer(truth))
    except InvalidOperation:
        return False


def boxed_math(response: str, truth: str) -> bool:
    """The last `\\boxed{…}`, compared as mathematics: 1/2 equals 0.5."""
    answer, expected = _last_boxed(response), _last_boxed(truth) or truth.strip().strip("$")
    if answer is None or answer == expected:
        return answer is not None
    from math_verify import parse, verify

    # Its time-outs are alarms, which only the main thread may set.
    limit = _MATH_TIMEOUT_S if threading.current_thread() is threading.main_thread() else None
    gold, given = (
        parse(f"\\boxed{{{text}}}", parsing_timeout=limit) for text in (expected, answer)
    )
    return bool(verify(gold, given, timeout_seconds=limit))


GRADERS: dict[GraderName, Callable[[str, str], bool]] = {
    "exact": exact,
    "gsm8k": gsm8k,
    "gsm8k_flexible": gsm8k_flexible,
    "math": boxed_math,
    "math_strict": verl_math.boxed_text,
    "dapo": verl_math.answer_line,
}
_VERL_SOURCES: dict[str, GraderName] = {
    "lighteval/MATH": "math_strict",
    "DigitalLearningGmbH/MATH-lighteval": "math_strict",
    "HuggingFaceH4/MATH-500": "math_strict",
    "math": "dapo",
    "math_dapo": "dapo",
    "math_dapo_reasoning": "dapo",
}


@dataclass(frozen=True, slots=True)
class Grader:
    name: GraderName

    def __call__(self, prompts: Sequence[Example], responses: Sequence[str]) -> list[ScorerResult]:
        return [self._grade(*pair) for pair in zip(prompts, responses, strict=True)]

    def shown(self, prompt: Example, response: str) -> str:
        return f"{quoted(response)} against {quoted(prompt.ground_truth)}"

    def _grade(self, prompt: Example, response: str) -> ScorerResult:
        name = grader_for(prompt.data_source) if self.name == "auto" else self.name
        truth = prompt.ground_truth
        if name is None:
            return Unscored(f"knows no data_source {prompt.data_source!r}")
        if truth is None:
            return Unscored("has no ground truth")
        accepted = truth if isinstance(truth, list | tuple) else [truth]
        texts = list(map(answer_text, accepted))
        # A column of floats keeps its `.0` when it is saved as CSV.
        texts += [text[:-2] for text in texts if _WHOLE_FLOAT.fullmatch(text)]
        right = float(any(GRADERS[name](response, text) for text in texts))
        score = 2 * right - 1 if name == "dapo" else right
        # Where scores may be ±1, their mean is no accuracy.
        return Detailed(score, {"acc": right}) if self.name in ("auto", "dapo") else score


def grader_for(data_source: str) -> GraderName | None:
    """verl's grader for a row's `data_source`; for other spellings of its maths sets, `math`."""
    if data_source.startswith("aime"):
        return "dapo"
    name = data_source.casefold().rpartition("/")[2]
    if name in ("gsm8k", "gsm8k_flexible"):
        return cast(GraderName, name)
    maths = name.startswith(("math", "aime", "hendrycks_math"))
    return _VERL_SOURCES.get(data_source, "math" if maths else None)


def final_answer(truth: str) -> str:
    """The number that ends a GSM8K solution, or a bare number, without separators."""
    return _bare(re.split(r"####|^A:", truth, flags=re.MULTILINE)[-1])


def _bare(number: str) -> str:
    return number.strip().replace(",", "").replace("$", "")


def _last_boxed(text: str) -> str | None:
    *before, last = _BOXED.split(text)
    inside = verl_math.enclosed(last, r"\\.|[{}]") if before else None
    return inside and inside.strip()
