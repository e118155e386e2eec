"""Numbers, values and lists as people read them, alike in the terminal and on the page."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from autotune.watchdog.verdict import without_noise

if TYPE_CHECKING:  # The doctor starts sooner without the records' models.
    from autotune.store.ranges import Range
    from autotune.store.run_records import Value

MISSING = "–"
# Escape sequences would let a model's output move the cursor, and lone surrogates cannot be saved.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def one_line(text: str, limit: int = 200) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def figure(number: float | None, sign: str = "") -> str:
    """A score or a KL: three decimals, unless they would hide it or add nothing."""
    if number is None:
        return MISSING
    if not math.isfinite(number):
        return "not finite"
    if number == 0 or 0.001 <= abs(number) < 100:
        return f"{number:{sign}.3f}"
    return _short_exponent(f"{number:{sign}.4g}" if abs(number) > 1 else f"{number:{sign}.1e}")


def kl(number: float | None) -> str:
    return figure(None if number is None else without_noise(number))


def figures(scores: Mapping[str, float | None], drift: float | None) -> list[str]:
    """Those that were measured, each after its name, and then the KL."""
    shown = [f"{name} {figure(value)}" for name, value in scores.items() if value is not None]
    return shown + [f"KL {kl(drift)}"] * (drift is not None)


def change(start: float | None, end: float | None) -> str:
    """A score, and the way that it has gone: "0.742, up from 0.230"."""
    if start is None or end is None:
        return figure(end)
    if figure(start) == figure(end):
        return f"{figure(end)}, as at the start"
    return f"{figure(end)}, {'up' if end > start else 'down'} from {figure(start)}"


def gain(number: float | None) -> str:
    return figure(number, sign="+")


def margin(difference: float) -> str:
    """How one score stands to another, as the words between them: "0.120 above"."""
    if difference == 0:
        return "level with"
    return f"{figure(abs(difference))} {'above' if difference > 0 else 'below'}"


def setting(value: "Value") -> str:
    """A config value as YAML would spell it, rounded to three digits."""
    if isinstance(value, float):
        if 0 < abs(value) < 0.001 or abs(value) >= 1e7:
            return _short_exponent(re.sub(r"\.?0*e", "e", f"{value:.2e}"))
        return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    if isinstance(value, list):
        return f"[{', '.join(setting(item) for item in value)}]"
    return value if isinstance(value, str) else json.dumps(value)


def searched(values: "Range") -> str:
    said = (", " if values.choices else " to ").join(map(setting, values.extremes))
    return said + f" in steps of {values.step}" * bool(values.step) + ", log scale" * values.log


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def sentence(clause: str) -> str:
    """End a recorded reason with a full stop. Its case stays, as it may begin with a key."""
    line = one_line(clause, 400)
    return line if line.endswith((".", "…", "?", "!")) else f"{line}."


def duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    if seconds < 99.5 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _short_exponent(number: str) -> str:
    return re.sub(r"e\+?(-?)0*(\d)", r"e\1\2", number)
