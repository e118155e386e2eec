"""`autotune train`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONFIG.yaml] [KEY=VALUE]...", help="A run config, then overrides."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder; one under studies/ if unset.")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help="conservative, balanced or aggressive.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="Run the workers on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    start_from: Annotated[
        Path | None,
        typer.Option("--from", help="Go on from this run, or this study's winner, in a new --out."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the config and print it, resolved.")
    ] = False,
) -> None:
    """Train one model under the watchdog. The same command resumes it."""
    from autotune.cluster.planning import shortage_here
    from autotune.config.loading import dry_run_text, file_and_overrides
    from autotune.process.death_notice import death_notice
    from autotune.process.interrupts import Interrupted
    from autotune.report.summary import print_summary
    from autotune.verbs import training
    from autotune.verbs.preflight import preflight_run
    from trainer.errors import InputError

    config, origin = training.load(*file_and_overrides(arguments or ()), preset, start_from, out)
    training.check(config)
    warnings = preflight_run(config) + ([] if address else shortage_here([config]))
    try:
        training.check_workers(config, address)
    except InputError as error:
        if address or not dry_run:
            raise
        warnings.append(str(error))  # the config may be meant for another machine
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if dry_run:
        print(dry_run_text(config), end="")
        return
    folder = training.run_folder(config, out, origin)
    try:
        with death_notice(folder.log_path):
            result = training.run_to_end(config, folder, address, show_progress=True, origin=origin)
    except Interrupted as interruption:
        print(
            f"Stopped by {interruption}. The same command resumes {folder.path}.", file=sys.stderr
        )
        raise typer.Exit(interruption.exit_code) from None
    print_summary(folder)
    if result.status == "failed":
        raise typer.Exit(1)
