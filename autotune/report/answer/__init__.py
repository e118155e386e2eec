"""The answer in plain words. The terminal and the HTML report both show this one."""

import os
from pathlib import Path

from autotune.report.answer.run import run_answer
from autotune.report.answer.sentences import Answer
from autotune.report.answer.study import study_answer
from autotune.report.overview import Folder, Overview


def answer_for(overview: Overview, *, shared: bool = False) -> Answer:
    path = folder_argument(overview.folder, shared=shared)
    if overview.manifest is None:
        return run_answer(overview, path)
    return study_answer(overview, overview.manifest, path)


def folder_argument(folder: Folder, *, shared: bool) -> str:
    """`shared` keeps this machine's paths out of the commands, for a page that others will read."""
    path = folder.path
    whole = Path(os.path.abspath(path))
    if whole.is_relative_to(Path.cwd()):
        shown = str(whole.relative_to(Path.cwd()))
    else:
        shown = whole.name if shared else str(path)
    return f"./{shown}" if shown.startswith("-") else shown
