"""What the page shows of a study as a whole."""

from dataclasses import dataclass

from autotune.judge.ranking import pareto_front
from autotune.report.html.axes import Axis
from autotune.report.html.importance import importance
from autotune.report.html.stability import Stability, stability
from autotune.report.overview import Overview
from autotune.store.study_records import Manifest, Rerun


@dataclass(frozen=True)
class AxisView:
    key: str
    ticks: list[tuple[float, str]]
    places: list[float | None]
    """One for each trial, from 0 to 1."""


@dataclass(frozen=True)
class StudyView:
    axes: list[AxisView]
    importance: dict[str, float]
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
        importance=importance(axes, overview.trials),
        stability=stability(overview, axes),
        front=[trial.number for trial in pareto_front(overview.trials)],
        kl_budget=manifest.kl_budget,
        reruns=overview.confirmation.reruns if overview.confirmation else [],
        objective=manifest.objective,
        order=sorted(range(len(overview.trials)), key=lambda n: overview.rank(overview.trials[n])),
    )


def _axis_view(axis: Axis, overview: Overview) -> AxisView:
    places = [
        axis.shown_at(t.params[axis.key]) if axis.key in t.params else None for t in overview.trials
    ]
    return AxisView(axis.key, axis.ticks(), places)
