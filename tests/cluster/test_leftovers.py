import subprocess
import sys
from pathlib import Path

import psutil

from autotune.cluster import leftovers
from tests.search.processes import is_alive

OWNER = """
import os, subprocess, sys
from autotune.cluster import leftovers
with leftovers.scratch_folder() as folder:
    agent = subprocess.Popen(["sleep", "100"], env=os.environ | {leftovers.MARK: str(folder)})
    print(agent.pid, folder, flush=True)
    sys.stdin.read()
"""


def test_the_next_start_clears_what_a_dead_owner_and_its_dead_janitor_left_and_nothing_else():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        pid, name = owner.stdout.readline().split()
        agent, folder = psutil.Process(int(pid)), Path(name)
        leftovers.clear_abandoned(folder.parent)
        assert is_alive(agent) and folder.exists()
        (janitor,) = set(owner.children()) - {agent}
        janitor.kill()
        owner.kill()
    leftovers.clear_abandoned(folder.parent)
    assert not is_alive(agent) and not folder.exists()
