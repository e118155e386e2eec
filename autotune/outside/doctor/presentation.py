"""A diagnosis as labelled sentences, and as JSON."""

import math
from dataclasses import asdict

from autotune.outside.doctor.advice import Advice
from autotune.outside.doctor.assessment import FEW_RECORDS
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.watchdog.verdict import Verdict

_ENDINGS = {
    "finished": "The job finished.",
    "unknown": "The log does not say. The job may still be running.",
    "out_of_memory": "The job ran out of memory.",
    "communication": "The job's processes lost each other.",
    "preempted": "The job was pre-empted or cancelled.",
    "interrupted": "The job was interrupted, as by Ctrl-C.",
    "error": "The job crashed.",
}


def headline(diagnosis: Diagnosis) -> str:
    if not diagnosis.records:
        return "The job ended before its first step."
    summary = diagnosis.summary
    if diagnosis.verdict != "healthy":
        return f"{diagnosis.verdict.capitalize()}: {summary}."
    died = f" until the job died after step {diagnosis.last_step}" * bool(diagnosis.failure)
    if diagnosis.warnings:
        warnings = "; ".join(warning.seen for warning in diagnosis.warnings)
        rest = f" No other fault{died}: {summary}." * bool(died or summary not in warnings)
        return f"Warning: {warnings}.{rest}"
    if diagnosis.gained:
        return f"Healthy{died}: {summary}."
    if diagnosis.records < FEW_RECORDS:
        return f"Too early to tell{died.replace(' until', ', and')}: {summary}."
    return f"No fault found{died}, and no clear gain: {summary}."


def facts(diagnosis: Diagnosis, advice: Advice | None) -> list[tuple[str, str]]:
    """Rows of a label and its text, which may have several lines."""
    rows = _timeline(diagnosis)
    if diagnosis.verdict != "healthy":
        rows.append(("Warnings", "\n".join(f"{warning.seen}." for warning in diagnosis.warnings)))
    ending = _ENDINGS[diagnosis.ended]
    if failure := diagnosis.failure:
        where = f", line {failure.line:,}" if failure.line else ""
        ending += f" Its first error{where}:\n{failure.quote}"
    rows.append(("Ended", ending))
    if advice:
        rows.append(("Likely cause", f"{advice.cause}."))
        rows.append(("Change", "\n".join(advice.changes)))
    if diagnosis.resumable:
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
        "last_good_step": diagnosis.context.last_good_step,
        "summary": headline(diagnosis),
        "warnings": [warning.rule for warning in diagnosis.warnings],
        "error": diagnosis.failure.quote if diagnosis.failure else None,
        "checkpoint": diagnosis.checkpoint._asdict() if diagnosis.checkpoint else None,
        "advice": asdict(advice) if advice else None,
        "keys": [asdict(use) for use in diagnosis.keys],
        "notices": diagnosis.notices,
        "findings": [
            {
                "step": finding.step,
                "rule": finding.rule,
                "severity": finding.severity,
                "message": finding.seen,
                "onset_step": finding.onset_step,
                "evidence": finite_evidence(finding),
            }
            for finding in diagnosis.findings
        ],
    }


def finite_evidence(finding: Verdict) -> dict[str, float | None]:
    return {name: v if math.isfinite(v) else None for name, v in finding.evidence.items()}


def _timeline(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    trouble, good = diagnosis.trouble, diagnosis.context.last_good_step
    if trouble is None:
        return []
    onset = trouble.onset_step or trouble.step
    text = f"Step {onset}. The {trouble.severity} came at step {trouble.step}."
    signs = [f for f in diagnosis.findings if f.severity != "note" and f.step < onset]
    if signs:
        text += f" The first sign was at step {signs[0].step}: {signs[0].seen}."
    return [("Onset", text), ("Last good step", "None." if good is None else str(good))]


def _checkpoint(diagnosis: Diagnosis) -> str:
    checkpoint = diagnosis.checkpoint
    if diagnosis.format == "autotune":
        return ""
    if checkpoint:
        return f"Step {checkpoint.step}" + (f": {checkpoint.path}" if checkpoint.path else ".")
    if diagnosis.trouble is None:
        return "The log shows none. Take the newest, global_step_N or checkpoint-N."
    newest = diagnosis.newest_sound_step
    if newest < 1:
        return "The trouble began too early for one. Start again."
    return f"The log shows none from before the onset. Take one whose step N is {newest} or less."
