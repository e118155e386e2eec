"""Types the commands of the README and the guides, as a newcomer would."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]


def blocks(readme, language):
    return re.findall(rf"^```{language}\n(.*?)^```", readme.read_text(), re.MULTILINE | re.DOTALL)


def test_every_command_works(tmp_path):
    clone = tmp_path / "clone"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    *commands, server = "".join(blocks(clone / "README.md", "sh")).splitlines()
    assert server.startswith("autotune ui")
    script = "\n".join(["set -ex", *commands, f"exec {server}"])
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "ARGS"))}
    with subprocess.Popen(
        ["bash", "-c", script],
        cwd=clone,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as shell:
        try:
            status = _status_of_the_first_page(shell.stdout)
        finally:
            shell.send_signal(signal.SIGTERM)
    assert status == 200
    assert (clone / "report.html").stat().st_size > 1_000_000

    _check_the_examples(clone)


@pytest.mark.parametrize("guide", ["tutorial", "preferences"])
def test_a_guide_works_when_shortened(tmp_path, guide):
    page = ROOT / "docs" / f"{guide}.md"
    folder = shutil.copytree(ROOT / "examples" / guide, tmp_path / "examples" / guide)
    for block in blocks(page, "yaml"):
        assert any(block in path.read_text() for path in folder.glob("*.yaml"))
    script = "".join(blocks(page, "sh")).replace("steps=20", "steps=3")
    small = "steps=2 data.batch_size=2 eval.prompts=4"
    script = re.sub(r"autotune (train|sweep) \S+\.yaml", rf"\g<0> {small}", script)
    script = re.sub(r"autotune sweep .*", r"\g<0> trials=4", script)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(
        ["bash", "-exc", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True
    )
    for code in blocks(page, "python"):
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)
    assert list(folder.glob("runs/*/result.json"))


def _status_of_the_first_page(lines):
    for line in lines:
        print(line, end="")
        if line.startswith("http://127.0.0.1"):
            with urlopen(line.strip(), timeout=60) as page:
                return page.status
    return None


def _check_the_examples(clone):
    (space,), (run,) = (blocks(clone / "README.md", kind) for kind in ("yaml", "bash"))
    (clone / "mine.yaml").write_text(space)
    prompts = [f"Count to {n}." for n in range(600)]
    pd.DataFrame({"prompt": prompts}).to_csv(clone / "prompts.csv", index=False)
    (clone / "reward.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return len(solution_str)\n"
    )
    for words in (run.split()[1:], ["sweep", "mine.yaml"]):
        subprocess.run([".venv/bin/autotune", *words, "--dry-run"], cwd=clone, check=True)
