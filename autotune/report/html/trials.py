"""One trial as the page shows it.

The page has a fixed allowance of points, incidents and text, which the trials share.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from autotune.report import text
from autotune.report.answer.sentences import ROUTINE_RULES, SettingRow, settings_table
from autotune.report.html.curves import Curve, Curves, Series, curves_of
from autotune.report.html.reading import start_reading
from autotune.report.html.reasons import why
from autotune.report.html.responses import Responses, clip, cut, responses_of
from autotune.report.overview import Overview, outcome
from autotune.store.run_records import Incident, SampleSet, Value
from autotune.store.study_records import TrialRecord
from autotune.watchdog.rules import title_of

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
class Moment:
    title: str
    samples: list[tuple[str, str, str]]
    """Prompt, response and reward."""


@dataclass(frozen=True)
class TrialView:
    events: list[Event]
    events_left_out: int
    discarded: list[tuple[int, int]]
    """Stretches of steps that an undo or a rollback took back."""
    curves: dict[str, Curve] = field(default_factory=dict)
    last_step: int = 0
    key: str = "0"
    """Stands for the trial in the page's address."""
    name: str = ""
    why: str = ""
    components: dict[str, float] = field(default_factory=dict)
    responses: Responses | None = None
    record: TrialRecord | None = None
    outcome: str = ""
    best: bool = False
    settings: list[SettingRow] = field(default_factory=list)
    moments: list[Moment] = field(default_factory=list)
    returned_step: int | None = None
    marks: dict[str, int] = field(default_factory=dict)
    """The steps of a log's `onset` and `checkpoint`."""


def start_views(
    overview: Overview, settings: Mapping[int, Mapping[str, Value]], trials: int
) -> Callable[[], list[TrialView]]:
    """Gives a function that finishes the trials' views. `trials` is how many share the page."""
    runs = [overview.run(trial) for trial in overview.trials]
    curves = start_reading(runs, _POINTS // max(trials, 1))

    def finish() -> list[TrialView]:
        views = [_trial_view(overview, t, settings[t.number], trials) for t in overview.trials]
        return list(map(_with_curves, views, curves()))

    return finish


def _trial_view(
    overview: Overview, trial: TrialRecord, settings: Mapping[str, Value], trials: int
) -> TrialView:
    run = overview.run(trial)
    result, incidents = run.read_result(), run.read_incidents()
    troubles = {incident.step for incident in incidents if incident.severity != "note"}
    room = _RESPONSE_BYTES // trials
    if trial == overview.best and overview.manifest:
        room += _RESPONSE_BYTES // 2
    named = result.named if result else {}
    return replace(
        _view(incidents, trials),
        key=str(trial.number),
        name=overview.label(trial),
        why=why(overview, trial),
        components={
            name.split("/", 1)[1]: value
            for name, value in named.items()
            if name.startswith("val_reward/")
        },
        responses=responses_of(run.read_rollouts(), troubles, room),
        record=trial,
        outcome=outcome(trial),
        best=trial == overview.best,
        settings=settings_table(trial, settings),
        moments=_moments(run.read_samples(), trials),
        returned_step=result.returned_step if result else None,
    )


def log_view(
    series: Mapping[str, Series],
    incidents: Sequence[Incident],
    marks: Mapping[str, int],
) -> TrialView:
    view = replace(_view(incidents, 1), marks=dict(marks))
    return _with_curves(view, curves_of(series, _POINTS))


def _with_curves(view: TrialView, curves: Curves) -> TrialView:
    return replace(view, curves=curves.by_signal, last_step=curves.last_step)


def _view(incidents: Sequence[Incident], trials: int) -> TrialView:
    events = _events(incidents, trials)
    return TrialView(
        events=events,
        events_left_out=len(incidents) - len(events),
        discarded=discarded(incidents),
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


def _weight(incident: Incident) -> tuple[bool, int]:
    return incident.rule in ROUTINE_RULES, _WEIGHT[_kind(incident)]


def _events(incidents: Sequence[Incident], trials: int) -> list[Event]:
    most = min(max(_INCIDENTS // trials, _FEWEST_INCIDENTS), _MOST_INCIDENTS)
    gravest = sorted(range(len(incidents)), key=lambda index: _weight(incidents[index]))
    kept = sorted(gravest[:most], key=lambda index: (incidents[index].step, index))
    return [
        Event(i.step, title_of(i.rule), _kind(i), cut(i.message, 80_000 // trials + 100), i.would)
        for i in (incidents[index] for index in kept)
    ]


def _moments(sets: list[SampleSet], trials: int) -> list[Moment]:
    rollbacks = [each for each in sets if each.moment == "before_rollback"]
    shown = [
        *[each for each in sets if each.moment == "start"][:1],
        *rollbacks[:1],
        *rollbacks[1:][-1:],
        *[each for each in sets if each.moment == "end"][-1:],
    ]
    each_has = 6 if trials <= 50 else 3
    room = _SAMPLE_BYTES // max(trials * len(shown) * each_has * 2, 1)
    room = min(max(room, _SHORTEST_TEXT), _LONGEST_TEXT)
    titles = {
        "start": "At the start",
        "before_rollback": "Before the rollback",
        "end": "At the end",
    }
    return [
        Moment(
            titles[each.moment] + (f" at step {each.step}" if each in rollbacks else ""),
            [
                (
                    clip(sample.prompt, room),
                    clip(sample.response, room),
                    text.figure(sample.reward and round(sample.reward, 3)),
                )
                for sample in each.samples[:each_has]
            ],
        )
        for each in shown
    ]
