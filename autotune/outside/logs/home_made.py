"""What a home-made training loop prints: JSON, pairs of a name and a number, or a table."""

import re

from autotune.outside.logs.key_table import meaning
from autotune.outside.logs.log_format import NUMBER, LogRow, flatten, json_object, number

_WORD = r"[A-Za-z][\w/.@-]{0,80}"
_PAIR = re.compile(
    rf"(?<![\w/.-])((?:{_WORD} ){{0,3}}?{_WORD})(?: ?[=:]| ) *\[?(?:[\w.]+\()?"
    rf"({NUMBER}(?:%| ?/ ?\d+(?![.\d]))?)"
)
_BARE_STEP = re.compile(r"(?:^|[\]|:-] *|\[ *)(\d{1,12} ?/ ?\d{1,12})(?![\d/.])")
_MAY_COUNT = re.compile(
    r"(?i)(?:step|iter\w*|update|episode|batch|round|epoch)[ =:\[]+\d|\d ?/ ?\d"
)
_COUNTERS = ("episode", "batch", "round")
_VALIDATES = re.compile(r"(?i)(?<![a-z/_])(?:eval|evaluation|val|validation|test)(?![\w/-])")
_CELL_BREAKS = tuple(map(re.compile, (r"\t", r"[|│┃]", r" {2,}", r"[ ,]+")))
_LONGEST = 2000


def json_line(line: str) -> LogRow | None:
    values = flatten(json_object(line))
    return LogRow(values) if _signals(values) & {"step", "epoch", "reward"} else None


def pairs(line: str) -> LogRow | None:
    """`step 12 | reward=0.4 | kl: 0.01` or `7/100 reward=0.4`."""
    if len(line) > _LONGEST or not (found := list(_PAIR.finditer(line))):
        return None
    values = _named({pair[1]: pair[2] for pair in found})
    signals = _signals(values)
    if "step" not in signals and _MAY_COUNT.search(line):
        counters = (value for key, value in values.items() if key.lower() in _COUNTERS)
        bare = _BARE_STEP.search(_PAIR.sub("", line))
        if count := next(counters, bare and bare[1]):
            values["step"] = count
            signals.add("step")
    if "step" not in signals:
        return None
    if "score" not in signals and _VALIDATES.search(line, 0, found[0].end()):
        return _validation(values)
    # An `accuracy` or a `score` in running text may be anything.
    measured = "score" in signals or ("reward" in signals and "reward" in line.lower())
    return LogRow(values) if measured else None


def _named(phrases: dict[str, str]) -> dict[str, object]:
    """Each number under the longest ending of its words that is known, such as `total reward`."""
    values: dict[str, object] = {}
    guesses: dict[str, object] = {}
    for phrase, value in phrases.items():
        words = phrase.split(" ")
        endings = (" ".join(words[start:]) for start in range(len(words)))
        key = next((ending for ending in endings if meaning(ending)), words[-1])
        (values if key == phrase else guesses)[key] = value
    # `format reward` stands in for the reward only where nothing else does.
    taken = _signals(values)
    return values | {k: v for k, v in guesses.items() if taken.isdisjoint(_signals({k: v}))}


def _validation(values: dict[str, object]) -> LogRow | None:
    meanings = {key: found[0] for key in values if (found := meaning(key))}
    scores = [values[key] for key, signal in meanings.items() if signal == "reward"]
    steps = {key: values[key] for key, signal in meanings.items() if signal == "step"}
    return LogRow({**steps, "eval_reward": scores[0]}) if scores else None


def _signals(values: dict[str, object]) -> set[str]:
    return {found[0] for key in values if (found := meaning(key))}


class PrintedTable:
    """A header that names a step and a reward, and the rows of numbers below it."""

    def __init__(self) -> None:
        self._header: list[str] = []
        self._break = _CELL_BREAKS[0]

    def parse(self, line: str) -> LogRow | None:
        if "reward" in line.lower() and len(line) <= 5 * _LONGEST:
            for cell_break in _CELL_BREAKS:
                if is_header(cells := _cells(line, cell_break)):
                    self._header = cells
                    self._break = cell_break if cell_break != _CELL_BREAKS[2] else _CELL_BREAKS[3]
                    return None
        if not self._header:
            return None
        cells = _cells(line.replace("No Log", "-").replace("No log", "-"), self._break)
        # pandas prints its index first, under no name.
        fits = len(cells) - len(self._header) in (0, 1)
        if not fits or sum(number(cell) is not None for cell in cells) < 2:
            return None
        values = zip(self._header, cells[-len(self._header) :], strict=True)
        return LogRow({key: cell for key, cell in values if cell != "-"})


def is_header(cells: list[str]) -> bool:
    signals = _signals(dict.fromkeys(cells))
    return signals >= {"step", "reward"} and all(number(cell) is None for cell in cells)


def _cells(line: str, cell_break: re.Pattern[str]) -> list[str]:
    return [cell.strip() for cell in cell_break.split(line.strip("|│┃ "))]
