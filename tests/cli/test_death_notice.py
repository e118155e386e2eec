"""A process that cannot say why it died."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys
from pathlib import Path
from autotune.process.death_notice import death_notice
from autotune.report.quiet import log_to
with death_notice(Path(sys.argv[1])), log_to(Path(sys.argv[1])):
    {}
"""


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed or crashed"),
        ("sys.exit(1)", None),
    ],
)
def test_the_terminal_is_told(tmp_path, ending, words):
    command = [sys.executable, "-c", PROGRAM.format(ending), tmp_path / "run.log"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    assert words in said if words else not said
