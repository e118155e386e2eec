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
ABORT = "os.write(2, b'memory allocation of 4096 bytes failed\\n'); os.kill(os.getpid(), 9)"


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (ABORT, "died for lack of memory: 'memory allocation of 4096 bytes failed'"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed or crashed"),
        ("sys.exit(1)", None),
    ],
)
def test_the_terminal_is_told(tmp_path, ending, words):
    (tmp_path / "run.log").write_text("An earlier try ran out of memory\n")
    command = [sys.executable, "-c", PROGRAM.format(ending), tmp_path / "run.log"]
    said = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    assert words in said if words else not said
