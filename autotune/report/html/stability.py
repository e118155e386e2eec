"""Where in the search space runs become unstable."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.report import text
from autotune.report.html.axes import Axis
from autotune.report.overview import Overview
from autotune.store.study_records import TrialRecord

_CLEAR_GAP = 0.5
"""The difference in the share of unstable trials that is worth a sentence."""

Judged = Sequence[tuple[TrialRecord, bool]]


@dataclass(frozen=True)
class Cell:
    label: str
    unstable: int
    trials: int


@dataclass(frozen=True)
class Stability:
    finding: str
    rows: dict[str, list[Cell]]


def stability(overview: Overview, axes: Sequence[Axis]) -> Stability:
    judged = [(trial, _unstable(overview, trial)) for trial in overview.ended]
    unstable = sum(flag for _, flag in judged)
    if not unstable:
        return Stability("No trial was unstable." if judged else "No trial has ended yet.", {})
    finding = f"{unstable} of {text.count(len(judged), 'trial')} showed instability."
    splits = [split for axis in axes for split in _splits(axis, judged)]
    if splits:
        chance, sentence = min(splits)
        finding += f" {sentence}"
        # The clearest of many thresholds looks clear even in noise.
        if chance * len(axes) * math.log2(len(judged)) > 0.05:
            finding += " With so few trials, that may be chance."
    return Stability(finding, {axis.key: _cells(axis, judged) for axis in axes})


def _unstable(overview: Overview, trial: TrialRecord) -> bool:
    if trial.state == "failed" or trial.healthy is False:
        return True
    incidents = overview.run(trial).read_incidents()
    return any((i.would or i.action) in ("undo", "rollback", "stop") for i in incidents)


def _cells(axis: Axis, judged: Judged) -> list[Cell]:
    labels = axis.bins()
    flags: list[list[bool]] = [[] for _ in labels]
    for trial, flag in judged:
        if (place := axis.place(trial.params.get(axis.key))) is not None:
            flags[min(int(place * len(labels)), len(labels) - 1)].append(flag)
    return [Cell(label, sum(f), len(f)) for label, f in zip(labels, flags, strict=True)]


def _splits(axis: Axis, judged: Judged) -> Iterator[tuple[float, str]]:
    """Each threshold that parts unstable trials from the rest, after its odds of being luck."""
    points = sorted(
        (value, flag)
        for trial, flag in judged
        if isinstance(value := trial.params.get(axis.key), int | float)
    )
    total, below = sum(flag for _, flag in points), 0
    for lower in range(1, len(points)):
        below += points[lower - 1][1]
        upper, above = len(points) - lower, total - below
        gap = above / upper - below / lower
        if points[lower - 1][0] == points[lower][0] or abs(gap) < _CLEAR_GAP:
            continue
        if gap > 0:
            side = f"{text.setting(points[lower][0])} or more, {above} of {upper}"
            rest = f"below that, {below} of {lower}"
        else:
            side = f"{text.setting(points[lower - 1][0])} or less, {below} of {lower}"
            rest = f"above that, {above} of {upper}"
        # One odd trial at the end of a range is no pattern.
        if min(lower, upper) >= 2 and (above if gap > 0 else below) >= 2:
            chance = _fisher(len(points), total, *((upper, above) if gap > 0 else (lower, below)))
            yield chance, f"With {axis.key} at {side} did; {rest}."


def _fisher(trials: int, unstable: int, drawn: int, found: int) -> float:
    """The chance that `drawn` trials, taken at random, hold at least `found` unstable ones."""
    ways = sum(
        math.comb(unstable, hits) * math.comb(trials - unstable, drawn - hits)
        for hits in range(found, min(drawn, unstable) + 1)
    )
    return ways / math.comb(trials, drawn)
