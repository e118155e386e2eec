"""Each case runs in a process of its own, since OpenMP's threads belong to the whole process."""

import os
import subprocess
import sys

import pytest

_START = """
import itertools, os, subprocess, sys, threading, time
import torch
from trainer import crowding

def threads():
    return len(os.listdir("/proc/self/task")) - threading.active_count()

def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        torch.ones(1 << 20).exp_()

torch.set_num_threads(2)
torch.ones(1 << 20)
alone = threads()
"""


def run(code, **chosen):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))} | chosen
    done = subprocess.run([sys.executable, "-c", _START + code], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_openmp_has_more_threads_than_cpus_only_while_ours_queue():
    run("""
clock, queueing = itertools.count(1), True
crowding._queued_seconds = lambda: {"1": next(clock) if queueing else 1}
watch = crowding.CrowdingWatch()
until(lambda: 2 + threads() - alone > len(os.sched_getaffinity(0)))
queueing = False
until(lambda: threads() == alone)
queueing = True
until(lambda: threads() > alone)
del watch
until(lambda: threads() == alone and threading.active_count() == 1)
""")


def test_a_program_that_shares_our_core_is_noticed():
    run("""
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
hog = subprocess.Popen([sys.executable, "-c", "while True: pass"])
try:
    watch = crowding.CrowdingWatch()
    until(lambda: any(thread.name == "idle team" for thread in threading.enumerate()))
    watch.stop()
    until(lambda: threading.active_count() == 1)
finally:
    hog.kill()
""")


@pytest.mark.parametrize("chosen", [{"GOMP_SPINCOUNT": "50"}, {"OMP_WAIT_POLICY": "ACTIVE"}])
def test_the_users_own_choice_stands(chosen):
    run("watch = crowding.CrowdingWatch()\nassert threading.active_count() == 1", **chosen)
