"""The answer in plain words. The terminal and the HTML report both show this one."""

import os
from pathlib import Path

from autotune.report import text
from autotune.report.answer.run import run_answer
from autotune.report.answer.sentences import Answer, Fact
from autotune.report.answer.study import study_answer
from autotune.report.overview import Folder, Overview

_MOST_FILES = 8


def answer_for(overview: Overview, *, shared: bool = False) -> Answer:
    path, manifest = folder_argument(overview.folder, shared=shared), overview.manifest
    answer = study_answer(overview, manifest, path) if manifest else run_answer(overview, path)
    # These make the figures less comparable, or less complete, than they seem.
    if accepted := overview.accepted:
        answer.facts.append(Fact("Changed inputs", " ".join(accepted)))
    if damaged := overview.damaged:
        left_out = f"{text.listed(damaged[:_MOST_FILES])} could not be read"
        answer.facts.append(Fact("Damaged files", f"{left_out}, so a better trial may be missing."))
    return answer


def folder_argument(folder: Folder, *, shared: bool) -> str:
    """`shared` keeps this machine's paths out of the commands, for a page that others will read."""
    path = folder.path
    whole = Path(os.path.abspath(path))
    if whole.is_relative_to(Path.cwd()):
        shown = str(whole.relative_to(Path.cwd()))
    else:
        shown = whole.name if shared else str(path)
    return f"./{shown}" if shown.startswith("-") else shown
