"""What an answer is made of, and the sentences that a study and a single run share."""

import math
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from autotune.judge.ranking import YOURS
from autotune.report import text
from autotune.store.run_records import Incident, RunResult, Value
from autotune.store.study_records import TrialRecord
from autotune.watchdog.config import smaller_steps
from autotune.watchdog.rules import RULES, title_of

Tone = Literal["good", "caution", "bad", "neutral"]

ROUTINE_RULES = tuple(name for name, rule in RULES.items() if rule.routine)
"""They only hand back what an earlier intervention took, so they are no news."""

SETTLED_RATE = (
    "A settled learning rate is the median over the last steps or, if it was automatic, the peak "
    "of the nearest schedule, so its curve may end elsewhere. The hold controller stays below it."
)

_DEEDS = {
    "undo": ("undid", "undone", "step"),
    "rollback": ("rolled back", "rolled back", "time"),
    "adjust": ("adjusted settings", "adjusted settings", "time"),
    "stop": ("stopped", "stopped", "run"),
}


class Fact(NamedTuple):
    label: str
    text: str


class SettingRow(NamedTuple):
    key: str
    sampled: str
    settled: str
    """Where the watchdog left it; empty if it did not move."""


class Bar(NamedTuple):
    """One contender's test score."""

    label: str
    score: float
    interval: tuple[float, float] | None = None
    kind: Literal["start", "other", "unhealthy", "best"] = "other"


class Command(NamedTuple):
    line: str
    purpose: str


@dataclass(frozen=True)
class Answer:
    headline: str
    standing: str
    """A word or two: `confirmed`, `tie`, `unconfirmed`, `no winner`, `running` and so on."""
    tone: Tone
    facts: list[Fact]
    settings: list[SettingRow] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)


def command(purpose: str, *arguments: str) -> Command:
    return Command(shlex.join(["autotune", *arguments]), purpose)


def look_commands(path: str) -> list[Command]:
    return [
        command("charts, curves and samples in one file", "report", path),
        command("compare in MLflow", "ui", path),
    ]


def chosen_values(trial: TrialRecord) -> dict[str, Value]:
    """What sets a trial apart. A preset does more than its swept values show."""
    preset = {"preset": trial.baseline} if trial.baseline not in (None, YOURS) else {}
    return {**preset, **trial.params}


def settings_table(trial: TrialRecord, settings: Mapping[str, Value]) -> list[SettingRow]:
    """The swept keys, and any other key that the watchdog moved."""
    settled = trial.settled
    sampled = chosen_values(trial)
    moved = [key for key, value in settled.items() if value != settings.get(key)]
    sampled |= {key: settings.get(key) for key in moved if key not in sampled}
    return [
        SettingRow(
            key,
            text.setting(value),
            text.setting(settled[key]) if settled.get(key, value) != value else "",
        )
        for key, value in sampled.items()
    ]


def gain_clause(start: float | None, end: float | None) -> str | None:
    if start is None or end is None:
        return None
    return f"test score {text.figure(end)}, {text.margin(end - start)} the starting model"


def model_facts(result: RunResult, equal_length_gain: float | None) -> list[Fact]:
    """What qualifies the returned model's score."""
    if result.returned_step == 0:
        said = "No trained model beat it and stayed healthy, so nothing was learned."
        return [Fact("Returned model", f"Only the starting model was returned. {said}")]
    facts = []
    if result.returned_step is not None and result.returned_step < result.steps:
        kept = f"The model from step {result.returned_step} of {result.steps}"
        facts.append(Fact("Returned model", f"{kept}; later ones were worse or not healthy."))
    if equal_length_gain is not None:
        held = f"With response length held equal, the gain is {text.gain(equal_length_gain)}."
        facts.append(Fact("Length", held))
    return facts


def noise_sentence(result: RunResult) -> str:
    error, start, end = result.test_score_error, result.initial_test_score, result.test_score
    if error is None or start is None or end is None:
        return ""
    said = f" The test score's standard error is {text.figure(error)}"
    # Both scores carry about that error, so their difference carries √2 times as much.
    within = result.returned_step != 0 and abs(end - start) < 1.96 * math.sqrt(2) * error
    if within and result.learned and result.gain is not None and result.gain_error is not None:
        paired = f"{text.gain(result.gain)} ± {text.figure(2 * result.gain_error)}"
        return f"{said}. Prompt by prompt, on all held-out prompts, the gain is {paired}."
    return said + (", so the gain may be noise." if within else ".")


def watchdog_deeds(incidents: Iterable[Incident]) -> str | None:
    """What the watchdog did, or else what it would have done, as a clause."""
    done: Counter[str] = Counter()
    withheld: Counter[str] = Counter()
    rules: Counter[str] = Counter()
    for incident in incidents:
        if incident.action != "note":
            done[incident.action] += 1
        elif incident.would in _DEEDS:
            withheld[str(incident.would)] += 1
        else:
            continue
        rules[incident.rule] += 1
    deeds = [
        f"{past if done else participle} {text.count(times, noun)}".replace(" 1 time", " once")
        for action, (past, participle, noun) in _DEEDS.items()
        if (times := (done or withheld)[action])
    ]
    if not deeds:
        return None
    named = sorted(rules, key=lambda rule: (rule in ROUTINE_RULES, -rules[rule]))
    causes = ", ".join(map(title_of, named[:3])) + (" and others" if len(named) > 3 else "")
    return f"{'' if done else 'only observed; it would have '}{text.listed(deeds)} ({causes})"


def gentler(settings: Mapping[str, Value]) -> Fact:
    advice = f"Raise kl.coef, or {smaller_steps(settings.get('actor.lr') == 'auto')}."
    if settings.get("watchdog.mode") in ("off", "observe"):
        advice += " With watchdog.mode=auto, harmful steps are undone as they happen."
    return Fact("What to change", advice)


def idle_watchdog(settings: Mapping[str, Value]) -> str:
    return (
        "It was off." if settings.get("watchdog.mode") == "off" else "It did not need to step in."
    )
