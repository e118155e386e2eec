"""How a trainer's log is described, and the pieces from which its lines are parsed."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|\.\d+|[nN]a[nN]\b|[iI]nf(?:inity)?\b)"
GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}(?:[,'’ ]\d{3})+(?:\.\d+)?")
_WRAPPED = re.compile(r"[\w.]+\(\[?\s*['\"]?([^\s,'\"\])]+)")
_LAST_COMMAS = re.compile(r"(?:, ?)?\},?$")
_JSON = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity", "none": "null"}
_BARE = re.compile(r"(?i)(?<=[\s:,\[-])(?:-?nan|inf|none)(?=\s*[,}\]])")
ITEM = re.compile(
    rf"""['"]([^'"]{{1,200}})['"]: ?(?:[\w.]+\()?['"]?({NUMBER}(?:/\d+)?)(?=['"]?[,)}}])"""
)
"""A number in a printed dict: `'reward': 0.4`."""
PAIR = re.compile(rf"(?<![\w/.-])([A-Za-z][\w/.-]{{0,80}}) ?[=: ] *({NUMBER}%?)")
"""A number in running text: `reward=0.4`."""


class LogRow(NamedTuple):
    values: Mapping[str, object]
    """Under the trainer's own keys, and left as written, since most are never needed."""
    step: int | None = None
    """Set where the step stands outside `values`."""
    part: Literal["first", "next", "last"] | None = None
    """Set where a record spans lines. It ends at its `last` part, or where another begins."""


class LineFormat(NamedTuple):
    name: str
    parse: Callable[[str], LogRow | None]
    """Gets one line of the console, without its colours and prefixes."""
    redrawn: bool = False
    """The line is a progress bar, which shows the same values many times."""
    steps_from_bar: bool = False
    """The line has no step, which a progress bar gives instead."""
    loose: bool = False
    """Other output may pass for it, so the lines of one record must lie close together."""


class LoggedCheckpoint(NamedTuple):
    step: int
    path: str | None
    """None where the log shows that one was saved, but not where."""


Resume = tuple[list[str], list[str]]
"""The overrides or commands that go on from a checkpoint, and remarks on them."""


@dataclass(frozen=True)
class TrainerLog:
    """All that the doctor knows of one trainer."""

    name: str
    settings: Mapping[str, str]
    """For each remedy, the lines to paste. `{}` stands for the new value."""
    line_formats: tuple[LineFormat, ...] = ()
    keys: Mapping[str, str] = field(default_factory=dict)
    """For each signal, its keys, best first. Those after `|` are a last resort."""
    known_by: tuple[str, ...] = ()
    """Sets of keys, any of which shows that this trainer wrote a table or an event file."""
    settings_if: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """What takes the place of `settings` in a run that logs a key, or printed a `name=value`."""
    remarks: Mapping[str, str] = field(default_factory=dict)
    """What else there is to know about a remedy."""
    resume: Callable[[LoggedCheckpoint | None, bool], Resume] = lambda checkpoint, new_lr: ([], [])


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
    elif GROUPED.fullmatch(text):
        text = re.sub("[,'’ ]", "", text)
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text.strip("'\""))
    except ValueError:
        return None


def json_object(line: str) -> dict[str, object]:
    """Empty unless `line` is one, perhaps with a last comma, or Python's `nan` and `inf`."""
    for mend in (False, True) if line.startswith("{") else ():
        text = _BARE.sub(lambda word: _JSON[word[0].lower()], line) if mend else line
        with suppress(ValueError, RecursionError):
            return dict(json.loads(_LAST_COMMAS.sub("}", text)))
    return {}
