"""The commands that pages offer to copy, run on real folders."""

import html
import re
import shlex
import sys
from pathlib import Path

from autotune.config.loading import load_run_config
from autotune.report.mirrors import ui
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from tests.compat.surface import cli

SPACE = """
base: {task: arithmetic, algorithm: grpo, steps: 2, eval.prompts: 32, tracking: []}
trials: 1
baselines: []
confirmation.seeds: 2
parameters:
  actor.lr: {low: 5e-4, high: 1e-3}
"""


def offered(folder):
    page = Path(cli("report", folder, "-o", "page.html").strip()).read_text()
    lines = re.findall(r'class="command copyable"><code>(.*?)</code>', page)
    return [shlex.split(html.unescape(line)) for line in lines]


def test_every_command_on_a_page_runs(tmp_path, monkeypatch):
    # test_mirrors.py starts the server itself. Here `ui` does all that comes before it.
    monkeypatch.setattr(ui, "Program", lambda *_, **__: sys.exit(0))
    monkeypatch.chdir(tmp_path)
    Path("space.yaml").write_text(SPACE)
    cli("sweep", "space.yaml", "--study", "my study")
    study = StudyFolder(Path("my study"))
    overrides, *commands = offered(study.path)
    assert load_run_config(None, overrides) == load_run_config(study.best_path)
    cli("train", *overrides, "--out", "my run")
    *of_the_run, _overrides = offered("my run")
    for program, *arguments in commands + of_the_run:
        assert program == "autotune"
        cli(*arguments)
    assert {words[1] for words in commands} == {"sweep", "report", "ui", "train", "export"}
    assert {words[1] for words in of_the_run} == {"train", "report", "ui", "export"}
    assert study.read_confirmation() and StudyFolder(Path("my study-again")).best_path.exists()
    first, again = (RunFolder(Path(name)).read_result() for name in ("my run", "my run-again"))
    assert first.test_score == again.test_score == study.read_trials()[0].test_score
    cli("report", "my study", "my run", "-o", "both.html")
    assert "on the same 32 test prompts" in Path("both.html").read_text()
