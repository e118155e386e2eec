"""Shows a diagnosis in the terminal and as a page."""

import shutil
import textwrap
from pathlib import Path

import typer

from autotune.outside.doctor.advice import Advice
from autotune.outside.doctor.causes import cited_signals
from autotune.outside.doctor.chart import ChartRecords
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.doctor.presentation import facts, finite_evidence, headline
from autotune.report.text import count, printable
from autotune.watchdog.verdict import Verdict

_INDENT = 16
_COLOURS = {"alarm": "red", "warning": "yellow", "note": None}
_TO_COPY = ("Change", "Resume")
_TO_PASTE = (*_TO_COPY, "Ended")
_MOST_FINDINGS = 30


def print_diagnosis(log: Path, diagnosis: Diagnosis, advice: Advice | None) -> None:
    typer.echo(printable(f"{log}: {_extent(diagnosis)}"))
    width = max((len(use.key) for use in diagnosis.keys), default=0)
    for use in diagnosis.keys:
        if diagnosis.format == "autotune" and not use.unit:
            continue  # Our own keys are the signals' names, so only a unit says anything.
        typer.echo(printable(f"  {use.signal:<21} {use.key:<{width}}  {use.unit}".rstrip()))
    typer.echo()
    colour = "red" if not diagnosis.sound else "green" if diagnosis.gained else None
    colour = "yellow" if diagnosis.sound and diagnosis.warnings else colour
    typer.secho(_hanging("", headline(diagnosis)), bold=True, fg=colour)
    for label, text in facts(diagnosis, advice):
        # A command, a path or a quoted error stays on one line, so that it can be pasted.
        whole = label in _TO_PASTE or (label == "Checkpoint" and diagnosis.checkpoint is not None)
        typer.echo(_hanging(f"{label:<{_INDENT}}", text, wrap=not whole))
    if diagnosis.findings:
        typer.echo()
    gravest = sorted(diagnosis.findings, key=lambda f: list(_COLOURS).index(f.severity))
    shown = {id(finding) for finding in gravest[:_MOST_FINDINGS]}
    for finding in diagnosis.findings:
        if id(finding) in shown:
            print_finding(finding)
    if len(gravest) > len(shown):
        typer.echo(f"… and {len(gravest) - len(shown):,} more, which --json lists.")


def print_finding(finding: Verdict, *, to_stderr: bool = False) -> None:
    text = _hanging(f"step {finding.step:<6} {finding.severity:<8} ", finding.seen)
    colour = _COLOURS[finding.severity]
    typer.secho(text, fg=colour, dim=colour is None, err=to_stderr)


def _hanging(label: str, text: str, *, wrap: bool = True) -> str:
    """`text` in a column to the right of `label`."""
    lines = printable(text).split("\n")
    if wrap:
        width = max(40, min(shutil.get_terminal_size().columns, 120) - len(label))
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = [part for line in lines for part in wrapper.wrap(line)]
    return label + f"\n{' ' * len(label)}".join(lines)


def write_report(
    out: Path, log: Path, diagnosis: Diagnosis, advice: Advice | None, curve: ChartRecords
) -> Path:
    from autotune.report.html import write_log_report
    from autotune.store.run_records import Incident

    incidents = [
        Incident(
            step=finding.step,
            rule=finding.rule,
            action="note",
            severity=finding.severity,
            message=finding.seen,
            onset_step=finding.onset_step,
            evidence=finite_evidence(finding),
        )
        for finding in diagnosis.findings
    ]
    keys = ", ".join(use.key for use in diagnosis.keys)
    rows, trouble = facts(diagnosis, advice), diagnosis.trouble
    marks = {
        "onset": trouble and trouble.onset_step,
        "checkpoint": diagnosis.checkpoint.step
        if diagnosis.checkpoint and diagnosis.resumable
        else None,
    }
    return write_log_report(
        out,
        name=log.resolve().name,
        signals=curve.records(),
        incidents=incidents,
        headline=headline(diagnosis),
        facts=[
            *(row for row in rows if row[0] not in _TO_COPY),
            ("Read", f"{_extent(diagnosis)}\n{keys}"),
        ],
        healthy=diagnosis.sound,
        caution="warning" if diagnosis.warnings else "" if diagnosis.gained else "no clear gain",
        commands=[(text, label) for label, text in rows if label in _TO_COPY],
        cited=cited_signals(diagnosis),
        marks={name: step for name, step in marks.items() if isinstance(step, int)},
    )


def _extent(diagnosis: Diagnosis) -> str:
    if not diagnosis.records:
        return "no records"
    records = count(diagnosis.records, "record")
    return f"{diagnosis.format}, {records}, steps {diagnosis.first_step} to {diagnosis.last_step}"
