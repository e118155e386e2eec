"""Maths answers compared as verl compares them: as text, after tidying the LaTeX.

The two sets of rules go back to the MATH data set (Hendrycks et al., 2021) and to Minerva
(Lewkowycz et al., 2022). Their oddities are kept, so that scores can be set beside verl's.
"""

import re
from collections.abc import Iterable

_ANSWER_LINE = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
_ANSWER_TAIL_CHARS, _BOX_TAIL_CHARS = 300, 100

_MATH_SPELLINGS = (
    *(("\n", ""), (r"\!", ""), ("\\\\", "\\"), ("tfrac", "frac"), ("dfrac", "frac")),
    *((noise, "") for noise in (r"\left", r"\right", r"^{\circ}", r"^\circ", r"\$")),
)
_MINERVA_WORDS = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits "
    "cents degrees cm gm pounds meters meals edges students childrentickets multiples"
)
_MINERVA_NOISE = (
    *_MINERVA_WORDS.split(),
    *(r"\text{s}", r"\text{.}", "\\text{\ns}", r"\text{}^2", r"\text{}^3", "\\text{\n}"),
    *(r"\text{}", r"\mathrm{th}", r"^\circ", r"^{\circ}", r"\;", r",\!", "{,}", '"', r"\dots"),
)
_MINERVA_SPELLINGS = (
    *(("an ", ""), ("a ", ""), (".$", "$"), (r"\$", ""), (r"\ ", ""), (" ", ""), ("mbox", "text")),
    *((r",\text{and}", ","), (r"\text{and}", ","), (r"\text{m}", r"\text{}")),
    *((noise, "") for noise in _MINERVA_NOISE),
)
_MINERVA_PATTERNS = (
    (r".*?\$(.*?)\$.*", r"$\1$"),
    *((rf"\\{wrapper}\{{(.*?)\}}", r"\1") for wrapper in ("text", "textbf", "overline")),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
)


def boxed_text(response: str, truth: str) -> bool:
    """verl's rule for MATH: the last `\\boxed{…}`, or a bare `\\boxed 5` up to the next `$`."""
    _, bare, rest = response.rpartition("\\boxed ")
    answer = rest.partition("$")[0] if bare else _box_at(response, response.rfind("\\boxed"))
    if answer is None:
        return False
    return answer == truth or None is not _math_form(answer) == _math_form(truth)


def answer_line(response: str, truth: str) -> bool:
    """verl's rule for DAPO and AIME: the last `Answer:` line; without one, a closing box."""
    if lines := _ANSWER_LINE.findall(response[-_ANSWER_TAIL_CHARS:]):
        return _minerva_form(lines[-1]) == _minerva_form(truth)
    tail = response[-_BOX_TAIL_CHARS:]
    return _box_at(tail, tail.rfind("\\boxed{")) == truth


def _box_at(text: str, start: int) -> str | None:
    """What the `\\boxed{` at `start` encloses. Escaped braces count like any others."""
    opens = start >= 0 and text.startswith("\\boxed{", start)
    return enclosed(text[start + len("\\boxed{") :], "[{}]") if opens else None


def enclosed(text: str, braces: str) -> str | None:
    """`text` up to the first match of `braces` that closes more than was opened."""
    depth = 1
    for brace in re.finditer(braces, text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()]
    return None


def _math_form(text: str) -> str | None:
    """`None` for text that the rules cannot tidy, which then equals only itself."""
    text, *units = _respelled(text, _MATH_SPELLINGS).split("\\text{ ")
    text = _respelled(text, (("\\\\%", ""), (r"\%", ""), (" .", " 0."), ("{.", "{0.")))
    text = "0" + text if text.startswith(".") else text
    text = re.sub(r"\A[^=]{0,2}=(?=[^=]*\Z)", "", text)
    if len(units) > 1 or re.search(r"\\sqrt(\\sqrt|\Z)", text):
        return None
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "")
    braced = _braced_fractions(text)
    if braced == "0.5":
        return r"\frac{1}{2}"
    return braced and re.sub(r"\A(0|-?[1-9][0-9]*)/(0|-?[1-9][0-9]*)\Z", r"\\frac{\1}{\2}", braced)


def _braced_fractions(text: str) -> str | None:
    """`\\frac12` and `\\frac1{2}` become `\\frac{1}{2}`."""
    whole, *fractions = text.split("\\frac")
    for rest in fractions:
        if not rest:
            return None
        if rest[0] != "{":
            if len(rest) == 1:
                return text
            rest = f"{{{rest[0]}}}" + (rest[1:] if rest[1] == "{" else f"{{{rest[1]}}}{rest[2:]}")
        whole += "\\frac" + rest
    return whole


def _minerva_form(text: str) -> str:
    text = _respelled(text.rpartition("=")[2], _MINERVA_SPELLINGS)
    for pattern, replacement in _MINERVA_PATTERNS:
        text = re.sub(pattern, replacement, text)
    text = text.replace("$", "")
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text.strip()


def _respelled(text: str, spellings: Iterable[tuple[str, str]]) -> str:
    for old, new in spellings:
        text = text.replace(old, new)
    return text
