"""The installed package works far from the checkout."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.search.processes import PATIENCE_S

ROOT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_init_then_sweep_in_an_empty_folder(tmp_path, source):
    home, work = tmp_path / "venv", tmp_path / "empty"
    work.mkdir()
    venv.create(home, with_pip=True)

    def run(program, *arguments):
        command = [home / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=work, text=True, timeout=PATIENCE_S)

    run("pip", "install", "-q", "--no-deps", source(tmp_path / "dist"))
    # This lends the dependencies. The checkout stays hidden, as their own .pth files are not read.
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run("python", "-c", "import trainer; print(trainer.__file__)").startswith(str(home))

    run("autotune", "init")
    run("autotune", "sweep", "search_space.yaml", "--trials", "3", "steps=4")
    status = json.loads(run("autotune", "status", "studies/search_space", "--json"))
    assert len(status["trials"]) == 3 and status["best"]
    assert list(work.glob("reports/*.html"))
