"""What every reader produces: one logged set of values, under the trainer's own keys."""

import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

_WRAPPED = re.compile(r"[\w.]+\(\[?\s*['\"]?([^\s,'\"\])]+)")


class Row(NamedTuple):
    values: Mapping[str, object]
    """Left as they were written, since most of them are never needed."""
    step: int | None = None
    """Set where the step stands outside `values`."""


def number(value: object) -> float | None:
    """A logged value as a number, even inside `np.float64(…)` or `tensor(…)`; else None."""
    if not isinstance(value, str | float | int):
        return None
    try:
        return float(value)
    except OverflowError:
        return None
    except ValueError:
        text = unicodedata.normalize("NFKC", str(value)).strip().replace("−", "-")
    if wrapped := _WRAPPED.match(text):
        text = wrapped[1]
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text.strip("'\""))
    except ValueError:
        return None
