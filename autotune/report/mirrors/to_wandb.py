"""Weights & Biases: a run for each trial, grouped under the study's name.

W&B can neither forget a step nor resume offline, so a trial that is resumed gets a new run.
"""

import os

import wandb

from autotune.report.mirrors.source import Source, curves
from autotune.report.overview import Folder, Overview
from autotune.store import files
from autotune.store.study_records import TrialRecord


class WandbMirror:
    def __init__(self, folder: Folder) -> None:
        self._ended_path = folder.path / "wandb" / "ended.txt"
        self._ended = set(files.read_lines(self._ended_path))
        self._open: dict[int, tuple[wandb.Run, list[str]]] = {}
        """Each trial's run, and the lines that it has been sent."""

    def sync(self, overview: Overview, *, last: bool) -> None:
        for trial in overview.trials:
            if _ending(trial) not in self._ended and overview.run(trial).exists():
                self._send(overview, Source(overview, trial))
        if last:
            for number in list(self._open):
                self._close(number, "superseded")
            wandb.teardown()

    def _send(self, overview: Overview, source: Source) -> None:
        trial = source.trial
        run, sent = self._open.get(trial.number, (None, []))
        if sent != source.lines[: len(sent)]:
            self._close(trial.number, "superseded")
            run, sent = None, []
        run = run or _start(overview, source)
        self._open[trial.number] = run, source.lines
        for step, values in map(curves, source.lines[len(sent) :]):
            run.log(values, step=step, commit=True)
        if trial.state != "running":
            run.config.update(source.params, allow_val_change=True)
            run.summary.update({**source.tags, **source.final})
            self._close(trial.number, source.tags["outcome"])
            files.append_line(self._ended_path, _ending(trial))
            self._ended.add(_ending(trial))

    def _close(self, number: int, tag: str) -> None:
        run, _ = self._open.pop(number)
        run.tags = (*(run.tags or ()), tag)
        run.finish(exit_code=int(tag == "failed"))


def _ending(trial: TrialRecord) -> str:
    return f"{trial.number} {trial.state} {trial.steps}"


def _start(overview: Overview, source: Source) -> wandb.Run:
    # The machine's figures, the console and the code would be this process's, not the trial's.
    settings = wandb.Settings(
        console="off",
        silent=True,
        save_code=False,
        disable_git=True,
        x_disable_stats=True,
        x_disable_meta=True,
        init_timeout=30,
    )
    return wandb.init(
        name=source.name,
        project=os.environ.get("WANDB_PROJECT", "autotune"),
        group=overview.name if overview.manifest else None,
        dir=overview.folder.path,
        config=source.params,
        reinit="create_new",
        settings=settings,
    )
