"""A diagnosis as labelled sentences, and as JSON."""

import math
from dataclasses import asdict
from typing import Any

from autotune.outside.doctor.advice import Advice
from autotune.outside.doctor.assessment import FEW_RECORDS, trend
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.report.text import count
from autotune.watchdog.verdict import Verdict

TO_COPY = ("Change", "Resume")
"""The labels of the rows that hold settings or commands."""
_ENDINGS = {
    "finished": "The job finished.",
    "unknown": "The log does not say. The job may still be running.",
    "out_of_memory": "The job ran out of memory.",
    "communication": "The job's processes lost each other.",
    "preempted": "The job was pre-empted or cancelled.",
    "interrupted": "The job was interrupted, as by Ctrl-C.",
    "error": "The job crashed.",
}


def extent(diagnosis: Diagnosis) -> str:
    if not diagnosis.records:
        return "no records"
    records = count(diagnosis.records, "record")
    return f"{diagnosis.format}, {records}, steps {diagnosis.first_step} to {diagnosis.last_step}"


def standing(diagnosis: Diagnosis) -> str:
    if not diagnosis.sound:
        return "not healthy"
    if diagnosis.warnings:
        return "warning"
    return "healthy" if _progress(diagnosis)[1] else "no clear gain"


def headline(diagnosis: Diagnosis) -> str:
    if not diagnosis.records:
        return "The job ended before its first step."
    summary, gained = _progress(diagnosis)
    if diagnosis.verdict != "healthy":
        grounds = [finding.seen for finding in diagnosis.grounds] or diagnosis.problems
        return f"{diagnosis.verdict.capitalize()}: {'; '.join(grounds) or summary}."
    died = f" until the job died after step {diagnosis.last_step}" * bool(diagnosis.failure)
    if diagnosis.warnings:
        warnings = "; ".join(warning.seen for warning in diagnosis.warnings)
        return f"Warning: {warnings}. Over the whole run{died}, {summary}."
    if gained:
        return f"Healthy{died}: {summary}."
    if len(diagnosis.history["reward"]) < FEW_RECORDS:
        return f"Too early to tell{died.replace(' until', ', and')}: {summary}."
    return f"No fault found{died}, and no clear gain: {summary}."


def facts(diagnosis: Diagnosis, advice: Advice | None) -> list[tuple[str, str]]:
    """Rows of a label and its text, which may have several lines."""
    rows = _timeline(diagnosis)
    if diagnosis.verdict != "healthy":
        others = (w for w in diagnosis.warnings if w not in diagnosis.grounds)
        rows.append(("Warnings", "\n".join(f"{warning.seen}." for warning in others)))
    ending = _ENDINGS[diagnosis.ended]
    if failure := diagnosis.failure:
        where = f", line {failure.line:,}" if failure.line else ""
        ending += f" Its first error{where}:\n{failure.quote}"
    rows.append(("Ended", ending))
    if advice:
        rows.append(("Likely cause", f"{advice.cause}."))
        rows += [("Change", "\n".join(advice.changes)), ("Why", "\n".join(advice.reasons))]
    elif standing(diagnosis) == "healthy":
        rows.append(("Advice", "There is nothing to change."))
    if diagnosis.resumable and diagnosis.format != "autotune":
        rows.append(("Checkpoint", _checkpoint(diagnosis)))
    if advice:
        rows += [("Resume", "\n".join(advice.resume)), ("Also", "\n".join(advice.remarks))]
    rows.append(("Note", "\n".join(diagnosis.notices)))
    return [(label, text) for label, text in rows if text]


def as_json(diagnosis: Diagnosis, advice: Advice | None) -> dict[str, object]:
    trouble = diagnosis.trouble
    return {
        "format": diagnosis.format,
        "records": diagnosis.records,
        "verdict": diagnosis.verdict,
        "ended": diagnosis.ended,
        "onset_step": trouble.onset_step if trouble else None,
        "alarm_step": trouble.step if trouble and trouble.severity == "alarm" else None,
        "last_good_step": diagnosis.last_good_step,
        "best_stretch": diagnosis.best_stretch and diagnosis.best_stretch._asdict(),
        "summary": headline(diagnosis),
        "warnings": [warning.rule for warning in diagnosis.warnings],
        "error": diagnosis.failure.quote if diagnosis.failure else None,
        "checkpoint": diagnosis.checkpoint._asdict() if diagnosis.checkpoint else None,
        "advice": asdict(advice) if advice else None,
        "keys": [asdict(use) for use in diagnosis.keys],
        "notices": diagnosis.notices,
        "findings": list(map(finding_json, diagnosis.findings)),
    }


def finding_json(finding: Verdict) -> dict[str, Any]:
    return {
        "step": finding.step,
        "rule": finding.rule,
        "severity": finding.severity,
        "message": finding.seen,
        "onset_step": finding.onset_step,
        "evidence": {k: v if math.isfinite(v) else None for k, v in finding.evidence.items()},
    }


def _progress(diagnosis: Diagnosis) -> tuple[str, bool]:
    """What the reward and the validation score did, and whether that is a clear gain."""
    values, scores = diagnosis.history["reward"].values, diagnosis.history["score"].values
    if len(values) < FEW_RECORDS:
        return f"reward is {values[-1]:.3g}" if values else "no reward was logged", False
    start, end, sigmas = trend(values)
    words = f"reward {'rose' if sigmas > 0 else 'fell'} from {start:.3g} to {end:.3g}"
    if abs(sigmas) <= 2:
        words = f"reward went from {start:.3g} to {end:.3g}, which is within its noise"
    if len(scores) < 2:
        return words, sigmas > 2
    words += f"; validation went from {scores[0]:.3g} to {scores[-1]:.3g}"
    return words, scores[-1] >= scores[0] and max(sigmas, trend(scores).sigmas) > 2


def _timeline(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    trouble, good, best = diagnosis.trouble, diagnosis.last_good_step, diagnosis.best_stretch
    if trouble is None:
        return []
    alarm = f" The alarm came at step {trouble.step}." * (trouble.severity == "alarm")
    stretch = "Steps {} to {}, with a mean reward of {:.3g}.".format(*best) if best else ""
    return [
        ("Onset", f"Step {trouble.onset_step or trouble.step}.{alarm}"),
        ("Last good step", "" if good is None else str(good)),
        ("Best stretch", stretch),
    ]


def _checkpoint(diagnosis: Diagnosis) -> str:
    if checkpoint := diagnosis.checkpoint:
        return f"Step {checkpoint.step}" + (f": {checkpoint.path}" if checkpoint.path else ".")
    if diagnosis.trouble is None:
        return "The log names none. Take your newest."
    if (newest := diagnosis.newest_sound_step) < 1:
        return "The trouble began too early for one. Start again."
    first = diagnosis.best_stretch.first if diagnosis.best_stretch else 1
    return f"The log names none from before the onset. Take one from steps {first} to {newest}."
