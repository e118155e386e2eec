import subprocess
import sys
from pathlib import Path

import psutil

from tests.search.processes import is_alive

OWNER = """
import os, subprocess, sys
from autotune.cluster import leftovers
with leftovers.scratch_folder() as folder:
    agent = subprocess.Popen(["sleep", "100"], env=os.environ | {leftovers.MARK: str(folder)})
    print(agent.pid, folder, flush=True)
    sys.stdin.read()
"""


def test_what_a_killed_owner_left_is_cleared():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        pid, name = owner.stdout.readline().split()
        agent, folder = psutil.Process(int(pid)), Path(name)
        assert is_alive(agent) and folder.exists()
        owner.kill()
        owner.stdout.read()  # The janitor holds the pipe until it is done.
    assert not is_alive(agent) and not folder.exists()
