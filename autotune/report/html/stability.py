"""Where in the search space runs become unstable."""

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.report import text
from autotune.report.html.axes import Axis
from autotune.report.overview import Overview
from autotune.store.study_records import TrialRecord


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
    return Stability(finding, {axis.key: _cells(axis, judged) for axis in axes})


def _unstable(overview: Overview, trial: TrialRecord) -> bool:
    if trial.state == "failed" or trial.healthy is False:
        return True
    incidents = overview.run(trial).read_incidents()
    return any((i.would or i.action) in ("undo", "rollback", "stop") for i in incidents)


def _cells(axis: Axis, judged: Sequence[tuple[TrialRecord, bool]]) -> list[Cell]:
    labels = axis.bins()
    flags: list[list[bool]] = [[] for _ in labels]
    for trial, flag in judged:
        if (place := axis.place(trial.params.get(axis.key))) is not None:
            flags[min(int(place * len(labels)), len(labels) - 1)].append(flag)
    return [Cell(label, sum(f), len(f)) for label, f in zip(labels, flags, strict=True)]
