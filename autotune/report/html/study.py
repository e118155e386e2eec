"""What the page shows of a study as a whole."""

from dataclasses import dataclass

from autotune.report import text
from autotune.report.html.axes import Axis
from autotune.report.html.importance import importance
from autotune.report.html.stability import Stability, stability
from autotune.report.overview import Overview
from autotune.store.ranking import pareto_front
from autotune.store.study_records import Manifest, Rerun

_MOST_NAMED = 4


@dataclass(frozen=True)
class AxisView:
    key: str
    ticks: list[tuple[float, str]]
    places: list[float | None]
    """One for each trial, from 0 to 1."""
    note: str
    """Names the trials whose values are outside the range."""


@dataclass(frozen=True)
class StudyView:
    axes: list[AxisView]
    importance: list[tuple[str, float]]
    stability: Stability
    front: list[int]
    kl_budget: float | None
    reruns: list[Rerun]
    objective: str
    order: list[int]
    """Places in the list of trials, best first."""


def study_view(overview: Overview, manifest: Manifest) -> StudyView:
    axes = [Axis(key=key, **dict(searched)) for key, searched in manifest.parameters.items()]
    return StudyView(
        axes=[_axis_view(axis, overview) for axis in axes],
        importance=list(importance(axes, overview.trials).items()),
        stability=stability(overview, axes),
        front=[trial.number for trial in pareto_front(overview.trials)],
        kl_budget=manifest.kl_budget,
        reruns=overview.confirmation.reruns if overview.confirmation else [],
        objective=manifest.objective,
        order=sorted(range(len(overview.trials)), key=lambda n: overview.rank(overview.trials[n])),
    )


def _axis_view(axis: Axis, overview: Overview) -> AxisView:
    places, outside = {}, []
    for trial in sorted(overview.trials, key=overview.rank):
        if axis.key not in trial.params:
            continue
        value = trial.params[axis.key]
        places[trial.number] = axis.place(value)
        if places[trial.number] is None:
            places[trial.number] = axis.beyond(value)
            drawn = "not drawn" if places[trial.number] is None else "drawn at the edge"
            outside.append(f"{overview.label(trial)} at {text.setting(value)}, {drawn}")
    if more := outside[_MOST_NAMED:]:
        outside[_MOST_NAMED:] = [f"{len(more)} more"]
    note = f"Outside the range: {'; '.join(outside)}." if outside else ""
    return AxisView(axis.key, axis.ticks(), [places.get(t.number) for t in overview.trials], note)
