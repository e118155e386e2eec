"""studies/example is committed, so that there is something to look at straight after installing."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from autotune.cli import report
from autotune.report.mirrors import ui
from autotune.store.study_folder import open_folder

ROOT = Path(__file__).parents[2]
EXAMPLE = Path("studies/example")


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A repository that holds what git would take of the example."""
    shutil.copytree(ROOT / EXAMPLE, tmp_path / EXAMPLE)
    shutil.copy(ROOT / ".gitignore", tmp_path)
    monkeypatch.chdir(tmp_path)
    git("init")
    git("add", ".")
    git("clean", "-fdx")
    return [Path(name) for name in git("ls-files", EXAMPLE).split()]


def test_it_is_small_and_holds_no_weights_database_or_machine_paths(checkout):
    assert {path.suffix for path in checkout} == {"", ".json", ".jsonl", ".yaml"}
    assert sum(path.stat().st_size for path in checkout) < 500_000
    assert [path for path in checkout if re.search(r"[\s\"'=]/\w+/", path.read_text())] == []


def test_report_and_ui_work_and_leave_the_checkout_clean(checkout, monkeypatch):
    report.command([EXAMPLE])
    page = Path("reports/example.html").read_text()
    assert re.search(r"<h1>Use .*: test score 0\.\d+, up from 0\.\d+", page)
    assert "task=arithmetic steps=30 " in page

    # test_mirrors.py starts the server itself. Here `serve` does all that comes before it.
    def no_server(*_, **__):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(ui, "Program", no_server)
        ui.serve(open_folder(EXAMPLE), None)
    assert len(list(EXAMPLE.glob("mlartifacts/**/config.yaml"))) == 7
    assert git("ls-files", "--modified", "--others", "--exclude-standard") == ""
