"""Weights & Biases: a run for each trial, grouped under the study's name.

W&B can neither forget a step nor resume offline, so a trial is sent once, when it has ended.
"""

import os

import wandb

from autotune.report.mirrors.source import Source, curves, digest, identity, read_source
from autotune.report.overview import Folder, Overview
from autotune.store import files


class WandbMirror:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._identity = identity(folder)
        self._sent_path = folder.path / "wandb" / "sent.txt"
        self._sent = set(files.read_lines(self._sent_path))

    def sync(self, overview: Overview, *, last: bool) -> None:
        for trial in overview.ended:
            run_id = f"{self._identity}-{trial.number}-{digest([trial.steps, trial.score])[:6]}"
            if run_id not in self._sent:
                self._send(overview, read_source(overview, trial), run_id)
                files.append_line(self._sent_path, run_id)
                self._sent.add(run_id)
        if last:
            wandb.teardown()

    def _send(self, overview: Overview, source: Source, run_id: str) -> None:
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
        with wandb.init(
            id=run_id,
            name=source.name,
            project=os.environ.get("WANDB_PROJECT", "autotune"),
            group=overview.name if overview.manifest else None,
            dir=self._folder.path,
            config=source.params,
            tags=[source.tags["outcome"]],
            settings=settings,
        ) as run:
            for signals in source.metrics:
                run.log(curves(signals), step=signals.step)
            run.summary.update({**source.final, **source.tags})
