"""One trial as the page shows it.

The page has a fixed allowance of points, incidents and text, which the trials share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from autotune.report import text
from autotune.report.answer.reasons import why
from autotune.report.html.curves import SIGNALS, Curve, Series, curves_of
from autotune.report.html.responses import Responses, clip, cut, responses_of
from autotune.report.in_force import settings_in_force
from autotune.report.overview import Overview, outcome
from autotune.store.run_records import Incident, SampleSet, Value
from autotune.store.study_records import TrialRecord
from autotune.watchdog.rules import title_of
from trainer.interface import Sample

_POINTS = 380_000
_INCIDENTS, _FEWEST_INCIDENTS, _MOST_INCIDENTS = 5000, 10, 500
_SAMPLE_BYTES, _SHORTEST_TEXT, _LONGEST_TEXT = 1_200_000, 160, 4000
_RESPONSE_BYTES = 1_000_000
"""Shared by the trials. A study's best has half as much again."""
_WEIGHT = {"stop": 0, "rollback": 1, "alarm": 2, "undo": 3, "warning": 4, "adjust": 5, "note": 6}


@dataclass(frozen=True)
class Event:
    step: int
    title: str
    kind: str
    """The action, or the severity of an incident that changed nothing."""
    message: str
    would: str | None


@dataclass(frozen=True)
class TrialView:
    events: list[Event]
    events_left_out: int
    discarded: list[tuple[int, int]]
    """Stretches of steps that an undo or a rollback took back."""
    curves: dict[str, Curve]
    last_step: int
    marks: Mapping[str, int]
    """The step that a run `returned`, or those of a log's `onset` and `checkpoint`."""
    key: str = "0"
    """Stands for the trial in the page's address."""
    name: str = ""
    why: str = ""
    components: list[str] = field(default_factory=list)
    figures: str = ""
    responses: Responses | None = None
    record: TrialRecord | None = None
    outcome: str = ""
    best: bool = False
    settings: dict[str, list[str]] = field(default_factory=dict)
    moments: dict[str, list[Sample]] = field(default_factory=dict)


def trial_view(
    overview: Overview, trial: TrialRecord, settings: Mapping[str, Value], trials: int
) -> TrialView:
    """`trials` is how many share the page."""
    run, best = overview.run(trial), bool(overview.manifest) and trial == overview.best
    result, incidents = run.read_result(), run.read_incidents()
    returned = result.returned_step if result and trial.state == "complete" else None
    marks = {} if returned is None else {"returned": returned}
    series = run.read_curves(SIGNALS, named=True)
    view = curves_view(series, incidents, marks, trials)
    troubles = {event.step for event in view.events if event.kind != "note"}
    room = _RESPONSE_BYTES // trials + best * _RESPONSE_BYTES // 2
    components = [
        f"{name.removeprefix('val_reward/')} {text.figure(value)}"
        for name, value in (result.named if result else {}).items()
        if name.startswith("val_reward/")
    ]
    said = text.figures({"objective": trial.objective, "score": trial.score}, trial.kl)
    return replace(
        view,
        key=str(trial.number),
        name=overview.label(trial),
        why=" · ".join(filter(None, [why(overview, trial), *trial.changes])),
        components=components,
        figures=", ".join(said + components),
        responses=responses_of(run.read_rollouts(), troubles, room),
        record=trial,
        outcome=outcome(trial),
        best=best,
        settings=settings_in_force(trial, settings, series),
        moments=_moments(run.read_samples(), trials),
    )


def curves_view(
    series: Mapping[str, Series],
    incidents: Sequence[Incident],
    marks: Mapping[str, int],
    trials: int = 1,
) -> TrialView:
    """As much as another trainer's log tells too."""
    events = _events(incidents, trials)
    return TrialView(
        events=events,
        events_left_out=len(incidents) - len(events),
        discarded=discarded(incidents),
        curves=curves_of(series, _POINTS // trials),
        last_step=max((max(steps) for steps, _ in series.values()), default=0),
        marks=marks,
    )


def discarded(incidents: Sequence[Incident]) -> list[tuple[int, int]]:
    stretches = sorted(
        (i.step - 1 if i.restored_to is None else i.restored_to, i.step)
        for i in incidents
        if i.action in ("undo", "rollback")
    )
    merged: list[tuple[int, int]] = []
    for start, end in stretches:
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _kind(incident: Incident) -> str:
    return incident.severity if incident.action == "note" else incident.action


def _events(incidents: Sequence[Incident], trials: int) -> list[Event]:
    most = min(max(_INCIDENTS // trials, _FEWEST_INCIDENTS), _MOST_INCIDENTS)
    gravest = sorted(range(len(incidents)), key=lambda index: _WEIGHT[_kind(incidents[index])])
    kept = sorted(gravest[:most], key=lambda index: (incidents[index].step, index))
    room = 80_000 // trials + 100
    return [
        Event(i.step, title_of(i.rule), _kind(i), cut(i.message, room), i.would)
        for i in (incidents[index] for index in kept)
    ]


def _moments(sets: list[SampleSet], trials: int) -> dict[str, list[Sample]]:
    """The start, the first and the last rollback, and the end."""
    titles = {"start": "at the start", "end": "at the end"}
    by_title = {titles.get(s.moment, f"before the rollback at step {s.step}"): s for s in sets}
    for title in [title for title in by_title if title not in titles.values()][1:-1]:
        del by_title[title]
    each_has = 6 if trials <= 50 else 3
    # The same for every trial, so that a prompt that they share is cut alike.
    room = min(max(_SAMPLE_BYTES // (trials * each_has * 6), _SHORTEST_TEXT), _LONGEST_TEXT)
    return {
        title: [
            Sample(clip(one.prompt, room), clip(one.response, room), one.reward)
            for one in each.samples[:each_has]
        ]
        for title, each in by_title.items()
    }
