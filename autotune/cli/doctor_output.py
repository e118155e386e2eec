"""Shows a diagnosis in the terminal."""

import shutil
import textwrap
from pathlib import Path

import typer

from autotune.outside.doctor import words
from autotune.outside.doctor.advice import Advice
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.report.text import printable
from autotune.watchdog.verdict import Verdict

_INDENT = 16
_COLOURS = {"alarm": "red", "warning": "yellow", "note": None}
_STANDINGS = {"not healthy": "red", "warning": "yellow", "healthy": "green"}
_MOST_FINDINGS = 30


def print_diagnosis(log: Path, diagnosis: Diagnosis, advice: Advice | None) -> None:
    typer.echo(printable(f"{log}: {words.extent(diagnosis)}"))
    width = max((len(use.key) for use in diagnosis.keys), default=0)
    for use in diagnosis.keys:
        if diagnosis.format == "autotune" and not use.unit:
            continue  # Our own keys are the signals' names, so only a unit says anything.
        typer.echo(printable(f"  {use.signal:<21} {use.key:<{width}}  {use.unit}".rstrip()))
    typer.echo()
    colour = _STANDINGS.get(words.standing(diagnosis))
    typer.secho(_hanging("", words.headline(diagnosis)), bold=True, fg=colour)
    # A command, a path or a quoted error stays on one line, so that it can be pasted.
    whole = (*words.TO_COPY, "Ended", diagnosis.checkpoint and "Checkpoint")
    for label, text in words.facts(diagnosis, advice):
        typer.echo(_hanging(f"{label:<{_INDENT}}", text, wrap=label not in whole))
    if findings := diagnosis.findings:
        typer.echo()
    gravest = sorted(findings, key=lambda f: list(_COLOURS).index(f.severity))[:_MOST_FINDINGS]
    for finding in filter(gravest.__contains__, findings):
        print_finding(finding)
    if len(findings) > len(gravest):
        typer.echo(f"… and {len(findings) - len(gravest):,} more, which --json lists.")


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
