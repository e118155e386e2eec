"""A diagnosis as a page with charts."""

from array import array
from bisect import bisect_left
from pathlib import Path

from autotune.outside.doctor import words
from autotune.outside.doctor.advice import Advice
from autotune.outside.doctor.causes import signs
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.report.answer.sentences import Answer, Command, Fact
from autotune.report.html.curves import log_panels
from autotune.report.html.page import Page, write_page
from autotune.report.html.trials import curves_view
from autotune.store.run_records import Incident
from autotune.watchdog.rules import rule_named
from trainer.signals import Signals


class Curves(dict[str, tuple["array[int]", "array[float]"]]):
    """Each signal's steps and values, packed, since a log may be long. The page thins them."""

    def add(self, signals: Signals) -> None:
        if "step" in self and signals.step < self["step"][0][-1]:
            for steps, values in self.values():  # What a resumed job undid would fold them back.
                kept = bisect_left(steps, signals.step)
                del steps[kept:], values[kept:]
        for name, value in signals.row().items():
            steps, values = self.setdefault(name, (array("q"), array("d")))
            steps.append(signals.step)
            values.append(value)


def write_log_report(
    out: Path, log: Path, diagnosis: Diagnosis, advice: Advice | None, curves: Curves
) -> Path:
    rows, trouble = words.facts(diagnosis, advice), diagnosis.trouble
    keys = ", ".join(use.key for use in diagnosis.keys)
    rows.append(("Read", f"{words.extent(diagnosis)}\n{keys}"))
    answer = Answer(
        words.headline(diagnosis),
        words.standing(diagnosis),
        facts=[Fact(label, text) for label, text in rows if label not in words.TO_COPY],
        commands=[Command(text, label) for label, text in rows if label in words.TO_COPY],
    )
    incidents = [
        Incident(action="note", **words.finding_json(finding)) for finding in diagnosis.findings
    ]
    marks = {"onset": trouble.onset_step} if trouble and trouble.onset_step else {}
    if diagnosis.checkpoint and diagnosis.resumable:
        marks["checkpoint"] = diagnosis.checkpoint.step
    series = {name: curve for name, curve in curves.items() if curve[0]}
    view, panels = curves_view(series, incidents, marks), log_panels(series, _cited(diagnosis))
    return write_page(
        Page("Log", log.resolve().name, answer, [view], [view.key], panels=panels), out
    )


def _cited(diagnosis: Diagnosis) -> list[str]:
    """The signals that the verdict and the cause rest on, most telling first."""
    checks = (rule_named(v.rule).detector for v in diagnosis.grounds + diagnosis.warnings)
    # A rule that reads many signals, as those for NaNs do, points at none of them.
    cited = [name for check in checks if check and len(check.needs) <= 2 for name in check.needs]
    if diagnosis.trouble:
        cited += [name for name, *_ in signs(diagnosis.history, diagnosis.trouble)]
    sets = [use.signal for use in diagnosis.keys if use.signal.startswith("score/")]
    return [*cited, *sets * ("score" in cited), *diagnosis.history.not_finite]
