"""`autotune doctor --follow`: prints findings as they come, and passes alarms to the hook."""

import shlex
from collections.abc import Callable
from pathlib import Path

import typer

from autotune.cli.doctor_output import print_finding
from autotune.config.run_config import NotifyConfig
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.outside.doctor.follow import follow
from autotune.outside.doctor.words import headline
from autotune.outside.logs.records import Recorder
from autotune.process.interrupts import Interrupted, deferred_signals
from autotune.run.notify import Notification, notify
from autotune.watchdog.verdict import Verdict
from trainer.errors import InputError


def watch(
    log: Path,
    new_recorder: Callable[[], Recorder],
    silence_s: float | None,
    hook: tuple[str | None, str | None],
    *,
    to_stderr: bool,
) -> tuple[Diagnosis, int | None]:
    """The last diagnosis, and the exit code if a signal ended the watch."""
    command, webhook = hook
    try:
        config = NotifyConfig(
            command=tuple(shlex.split(command)) if command else None, webhook=webhook
        )
    except ValueError as error:
        raise InputError(f"the notification hook cannot be used: {error}") from None

    def report(finding: Verdict) -> None:
        print_finding(finding, to_stderr=to_stderr)
        if finding.severity == "alarm" or finding.rule == "stalled":
            notify(config, Notification("alarm", str(log), finding.step, finding.seen))

    typer.echo(f"Following {log} until its job ends. Ctrl-C stops.", err=True)
    with deferred_signals() as stop:
        try:
            diagnosis = follow(log, new_recorder, report, silence_s, lambda: bool(stop.signal))
        except InputError:
            if stop.signal:
                raise typer.Exit(Interrupted(stop.signal).exit_code) from None
            raise
    if stop.signal:
        return diagnosis, Interrupted(stop.signal).exit_code
    quote = f" {diagnosis.failure.quote}" if diagnosis.failure else ""
    notify(
        config, Notification("end", str(log), diagnosis.last_step or 0, headline(diagnosis) + quote)
    )
    return diagnosis, None
