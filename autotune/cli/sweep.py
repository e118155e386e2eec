"""`autotune sweep`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def command(
    space: Annotated[Path, typer.Argument(metavar="SPACE.yaml", help="A search-space file.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the base config or the search."),
    ] = None,
    study: Annotated[
        Path | None, typer.Option(help="The study folder.", show_default="studies/SPACE")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(help="Trials in all, baselines included. More extends a study.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(help="Most compute in all: 2000steps, 6h or 48gpu-hours.")
    ] = None,
    confirm: Annotated[
        bool, typer.Option("--confirm", help="Rerun the leaders and baselines on fresh seeds.")
    ] = False,
    preset: Annotated[
        str | None, typer.Option(help="conservative, balanced or aggressive.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="Join this Ray cluster: HOST:PORT, or auto.")
    ] = None,
    tries: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="'KEY=VALUE ...'", help="Add this trial. May be repeated."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the space and print the plan.")
    ] = False,
) -> None:
    """Search for the settings that learn best. The same command resumes the search."""
    from autotune.cluster.planning import shortage_here
    from autotune.config.loading import dry_run_text
    from autotune.process.interrupts import Interrupted
    from autotune.report.quiet import say
    from autotune.search.reopening import refuse_changes
    from autotune.search.sweep import Sweep
    from autotune.store.lock import is_locked

    options = (study, trials, budget, confirm, preset, address, tries or ())
    sweep = Sweep(space, overrides or (), *options)
    plan, folder = sweep.plan, sweep.folder
    if plan.tries and not dry_run and is_locked(folder.path):
        refuse_changes(folder, plan)
        folder.add_tries(plan.tries)
        say(f"Asked the sweep that is running in {folder.path} to try this next.")
        return
    placement = sweep.check()
    say(f"{'Resuming' if folder.exists() else 'Starting'} the study in {folder.path}")
    for line in plan.describe(str(placement or "on the Ray cluster")):
        say(line)
    for warning in sweep.warnings() + ([] if address else shortage_here(plan.space.corners)):
        print(f"warning: {warning}", file=sys.stderr)
    if dry_run:
        print(f"\nThe base config:\n{dry_run_text(plan.space.base)}", end="")
        return
    try:
        sweep.run(placement, show_progress=True)
    except Interrupted as interruption:
        print(
            f"Stopped by {interruption}. The same command resumes {folder.path}.", file=sys.stderr
        )
        raise typer.Exit(interruption.exit_code) from None
    _conclude(folder.path)


def _conclude(path: Path) -> None:
    from autotune.report.html import write_report
    from autotune.report.quiet import say
    from autotune.report.summary import print_summary
    from autotune.store.study_folder import StudyFolder
    from trainer.errors import InputError

    folder = StudyFolder(path)
    print_summary(folder)
    # reports/ belongs with studies/. A study that is kept elsewhere holds its own report.
    at_home = path.resolve().parent == Path("studies").resolve()
    out = Path("reports", f"{path.resolve().name}.html") if at_home else path / "report.html"
    try:
        say(f"\nReport: {write_report(folder, out)}")
    except (OSError, InputError) as error:
        print(f"warning: the report was not written: {error}", file=sys.stderr)
    if all(trial.state == "failed" for trial in folder.read_trials()):
        raise typer.Exit(1)
