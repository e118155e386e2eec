"""Finds the mark in a judge's reply."""

import json
import re

_NUMBER = r"-?\d+(?:[.,]\d+)?"
_RANGE = r"(?:(?:from |on a scale (?:of|from) )?\d+\s*(?:-|–|to)\s*\d+|(?:out of |/\s*)\d+)"
_MARK = rf"(?P<mark>(?>{_NUMBER}))(?!\s*(?:-|–|to)\s*\d)(?:[\]*]*\s*(?:/|out of)\s*(?P<most>\d+))?"
_LABELLED = re.compile(
    rf"(?:score|rating)(?:[\s*]*[(\[]?{_RANGE}[)\]]?(?=[\s*]*[:=]))?(?: is)?\W{{0,8}}?{_MARK}",
    re.IGNORECASE,
)
_BARE = re.compile(rf"\W*?{_MARK}\W*")
_QUOTATION = re.compile(r'"[^"\n]*"|“[^”\n]*”|`[^`\n]*`|(?<!\w)[\'‘][^\'’\n]*[\'’](?!\w)')
_BOXED = re.compile(r"\\boxed\s*\{(?:\\\w+\{([^{}]*)\}|([^{}]*))\}")
_NOT_THE_VERDICT = re.compile(r"\A.*</think>|<response>.*?</response>", re.DOTALL)


def read_mark(reply: str, judged: str, scale: int) -> float | None:
    """The verdict from 0 to `scale`, if there is one. `judged` may hold a mark to be quoted."""
    text = _NOT_THE_VERDICT.sub("", reply).strip()
    try:
        fields = json.loads(text.removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        fields = None
    if isinstance(fields, dict):
        text = next((str(v) for k, v in fields.items() if k.lower() in ("score", "rating")), "")
    last, text = text.rstrip("\\]$ \n").rpartition("\n")[2], _unboxed(text)
    found = _BARE.fullmatch(text) or _verdict(text, _unboxed(judged))
    # A box alone on the last line is the verdict, unless it may be the response's own answer.
    if found is None and (box := _BOXED.search(last)) and box[0] not in judged:
        found = _BARE.fullmatch(_unboxed(last))
    if found is None or int(found["most"] or scale) != scale:
        return None
    mark = float(found["mark"].replace(",", "."))
    return mark if 0 <= mark <= scale else None


def _unboxed(text: str) -> str:
    return _BOXED.sub(r"\1\2", text)


def _verdict(text: str, judged: str) -> re.Match[str] | None:
    """The last mark that ends its line; failing that, the last one inside a sentence."""
    planted = {found["mark"] for found in _LABELLED.finditer(judged)}
    ranked = []
    for found in _LABELLED.finditer(text):
        start = text.rfind("\n", 0, found.start()) + 1
        before, after = text[start : found.start()], text[found.end() :].partition("\n")[0]
        ends_line = not re.search(r"\w", after)
        alone = ends_line and not re.search(r"\w", before)
        quoted = before.lstrip().startswith(">") or any(
            span.start() < len(before) and span.end() >= found.end() - start
            for span in _QUOTATION.finditer(before + found[0] + after)
        )
        echoed = found["mark"] in planted
        if (quoted and (echoed or not alone)) or (echoed and not ends_line):
            continue
        # A judge may agree with the mark that a response gave itself, so it only loses ties.
        ranked.append(((alone if echoed else ends_line, not echoed, found.start()), found))
    return max(ranked, key=lambda one: one[0])[1] if ranked else None
