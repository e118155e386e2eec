"""How a trainer's log is described, and the pieces from which its lines are parsed."""

import io
import json
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple, TextIO

LONGEST_LINE = 1 << 20
"""Characters. The rest of a console's longer line is skipped."""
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


class LogText(NamedTuple):
    path: Path
    head: str
    """The first lines, by which a reader knows its format."""
    rest: TextIO

    def lines(self) -> Iterator[str]:
        return chain(io.StringIO(self.head, newline=""), self.rest)


class LogRow(NamedTuple):
    values: Mapping[str, object]
    """Under the trainer's own keys, and left as written, since most are never needed."""
    step: float | None = None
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


class LoggedCheckpoint(NamedTuple):
    step: int
    path: str | None
    """None where the log shows that one was saved, but not where."""


class Resume(NamedTuple):
    """How to go on from a checkpoint, as lines to paste.

    They may hold its `{step}`, its `{path}`, the path `{quoted}` for a shell, and a `{copy}`'s.
    """

    folder: str = ""
    """Stands in for the path, where the log gives none."""
    as_it_was: str = ""
    with_new_lr: str = ""
    remark: str = ""
    """On the new learning rate."""


class TrainerLog(NamedTuple):
    """All that the doctor knows of one trainer."""

    name: str
    settings: Mapping[str, str]
    """For each remedy, the lines to paste. `{}` stands for the new value."""
    line_formats: tuple[LineFormat, ...] = ()
    keys: Mapping[str, str] = {}
    """For each signal, its keys, best first. Those after `|` are a last resort."""
    known_by: tuple[str, ...] = ()
    """Sets of keys, any of which shows that this trainer wrote a table or an event file."""
    settings_if: Mapping[str, Mapping[str, str]] = {}
    """What takes the place of `settings` in a run that logs a key, or printed a `name=value`."""
    resume: Resume = Resume()


def by_step(values: Iterable[tuple[float, str, object]]) -> Iterator[LogRow]:
    """Rows from single values in any order. Some writers log one whole curve before the next."""
    rows: dict[float, dict[str, object]] = defaultdict(dict)
    for step, key, value in values:
        rows[step][sys.intern(key)] = value
    return (LogRow(rows[step], step) for step in sorted(rows))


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


def flatten(record: dict[str, object]) -> dict[str, object]:
    """`{"train": {"reward": 1}}` as `{"train/reward": 1}`."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update({f"{key}/{inner}": item for inner, item in value.items()})
        else:
            flat[key] = value
    return flat


def json_object(line: str) -> dict[str, object]:
    """Empty unless `line` is one, perhaps with a last comma, or Python's `nan` and `inf`."""
    for mend in (False, True) if line.startswith("{") else ():
        text = _BARE.sub(lambda word: _JSON[word[0].lower()], line) if mend else line
        with suppress(ValueError, RecursionError):
            return dict(json.loads(_LAST_COMMAS.sub("}", text)))
    return {}
