"""What the page shows of a study as a whole."""

from collections.abc import Sequence

from autotune.judge.ranking import pareto_front
from autotune.report import text
from autotune.report.html.axes import Axis
from autotune.report.html.importance import importance
from autotune.report.overview import Overview
from autotune.store.study_records import Manifest, TrialRecord


def study_view(overview: Overview, manifest: Manifest) -> dict[str, object]:
    """For study.html and study.js. `order` has places in the list of trials, best first."""
    axes = [Axis(key=key, **dict(searched)) for key, searched in manifest.parameters.items()]
    trials = overview.trials
    return {
        "axes": [_axis_view(axis, trials) for axis in axes],
        "importance": importance(axes, trials),
        "stability": _stability(overview, axes),
        "front": [trial.number for trial in pareto_front(trials)],
        "kl_budget": manifest.kl_budget,
        "reruns": overview.confirmation.reruns if overview.confirmation else [],
        "objective": manifest.objective,
        "order": sorted(range(len(trials)), key=lambda n: overview.rank(trials[n])),
    }


def _axis_view(axis: Axis, trials: Sequence[TrialRecord]) -> dict[str, object]:
    """With a place for each trial, from 0 to 1."""
    places = [axis.shown_at(t.params[axis.key]) if axis.key in t.params else None for t in trials]
    return {"key": axis.key, "ticks": axis.ticks(), "places": places}


def _stability(overview: Overview, axes: Sequence[Axis]) -> dict[str, object]:
    """Where in the search space runs become unstable."""
    judged = [(trial, _unstable(overview, trial)) for trial in overview.ended]
    finding = "No trial was unstable." if judged else "No trial has ended yet."
    if unstable := sum(flag for _, flag in judged):
        finding = f"{unstable} of {text.count(len(judged), 'trial')} showed instability."
    rows = {axis.key: _cells(axis, judged) for axis in axes if unstable}
    return {"finding": finding, "rows": rows}


def _unstable(overview: Overview, trial: TrialRecord) -> bool:
    if trial.state == "failed" or trial.healthy is False:
        return True
    incidents = overview.run(trial).read_incidents()
    return any((i.would or i.action) in ("undo", "rollback", "stop") for i in incidents)


def _cells(axis: Axis, judged: Sequence[tuple[TrialRecord, bool]]) -> list[dict[str, object]]:
    labels = axis.bins()
    flags: list[list[bool]] = [[] for _ in labels]
    for trial, flag in judged:
        if (place := axis.place(trial.params.get(axis.key))) is not None:
            flags[min(int(place * len(labels)), len(labels) - 1)].append(flag)
    cells = zip(labels, flags, strict=True)
    return [{"label": label, "unstable": sum(f), "trials": len(f)} for label, f in cells]
