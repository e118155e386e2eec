"""`autotune doctor`: what a training log shows, and what to do about it."""

from pathlib import Path
from typing import Annotated

import typer

NOT_HEALTHY = 3


def command(
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="A log, a TensorBoard folder or a run.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON only.")] = False,
    follow: Annotated[bool, typer.Option("--follow", help="Watch until the job ends.")] = False,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="FILE.html", help="Write an HTML report.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="SIGNAL=KEY", help="Name a key by hand, as in reward=my_score."),
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which run, where LOG holds several.")
    ] = None,
    silence: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", min=0.1, help="With --follow: the longest pause between steps."
        ),
    ] = None,
    notify_command: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="With --follow: gets each alarm as JSON on stdin."),
    ] = None,
    notify_webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="With --follow: each alarm is posted here.")
    ] = None,
) -> None:
    """Diagnose a log of verl, TRL and others. Exits 3 if the run is not healthy, or crashed."""
    import gc
    import json

    gc.set_threshold(100_000)  # Imports and records make many objects, and hardly any cycles.
    from autotune.cli.doctor_output import print_diagnosis
    from autotune.outside.doctor import words
    from autotune.outside.doctor.advice import advise
    from autotune.outside.doctor.doctor import diagnose
    from trainer.errors import InputError

    columns, code = {}, None
    for pair in column or ():
        signal, equals, key = pair.partition("=")
        if not equals:
            raise InputError(f"--column takes SIGNAL=KEY, such as reward={pair}")
        columns[signal.strip()] = key.strip()
    if not follow and (silence or notify_command or notify_webhook):
        raise InputError("--silence, --notify-command and --notify-webhook need --follow")
    if out is not None and out.exists() and log.exists() and out.samefile(log):
        raise InputError(f"-o would overwrite the log itself, {log}")
    if follow:
        from autotune.cli.doctor_follow import watch
        from autotune.outside.logs.records import Recorder

        hook = (notify_command, notify_webhook)
        diagnosis, code = watch(
            log, lambda: Recorder(columns, run), silence, hook, to_stderr=as_json
        )
    if out is not None:
        from autotune.outside.doctor.page import Curves, write_log_report

        curves = Curves()
        read = diagnose(log, columns=columns, run=run, on_record=curves.add)
    if not follow:
        diagnosis = read if out else diagnose(log, columns=columns, run=run)
    advice = advise(diagnosis)
    if as_json:
        print(json.dumps(words.as_json(diagnosis, advice), indent=2))
    else:
        print_diagnosis(log, diagnosis, advice)
    if out is not None:
        typer.echo(f"Wrote {write_log_report(out, log, diagnosis, advice, curves)}", err=True)
    raise typer.Exit(code or (0 if diagnosis.sound else NOT_HEALTHY))
