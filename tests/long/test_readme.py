"""Types the README's commands into a fresh clone, as a newcomer would."""

import os
import re
import signal
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pandas as pd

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

    (space,) = blocks(clone / "README.md", "yaml")
    _check_the_example(clone, space)


def _status_of_the_first_page(lines):
    for line in lines:
        print(line, end="")
        if line.startswith("http://127.0.0.1"):
            with urlopen(line.strip(), timeout=60) as page:
                return page.status
    return None


def _check_the_example(clone, space):
    (clone / "mine.yaml").write_text(space)
    prompts = [[{"role": "user", "content": f"Count to {n}."}] for n in range(600)]
    pd.DataFrame({"prompt": prompts}).to_parquet(clone / "train.parquet")
    (clone / "reward.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return len(solution_str)\n"
    )
    subprocess.run([".venv/bin/autotune", "sweep", "mine.yaml", "--dry-run"], cwd=clone, check=True)
