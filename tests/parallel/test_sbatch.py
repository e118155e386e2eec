"""The shipped batch script's handling of signals, with stand-ins for Slurm, Ray and the sweep."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "slurm.sbatch"
STAND_INS = {
    "scontrol": 'if [ "$1" = show ]; then printf "a\\nb\\n"; else echo "scontrol $*" >> log; fi',
    # A step is a process group here, so that a signal can reach all of it, as Slurm's does.
    "srun": """
        while [ "${1#--}" != "$1" ]; do shift; done
        setsid "$@" & echo $! >> steps
        trap "kill -KILL -$!" TERM; wait
    """,
    "ray": """
        trap 'echo "ray ended" >> log; exit' TERM
        echo "ray $* token=$RAY_AUTH_TOKEN" >> log; sleep 60 & wait
    """,
    "scancel": 'if [ "$*" = "--batch --signal=TERM 42" ]; then kill -TERM "$(cat job)"; fi',
    "python": 'if [ "$1" = -c ]; then echo made-up; fi',
    "autotune": """
        trap 'sleep 0.3; echo saved >> log; exit 143' TERM
        echo "autotune $*" >> log
        until [ -e finish ]; do sleep 0.05; done
    """,
}


@pytest.mark.parametrize(
    ("warning", "status", "ending"),
    [
        (None, 0, []),
        (signal.SIGUSR1, 143, ["saved", "scontrol requeue 42"]),
        (signal.SIGTERM, 143, ["saved"]),
        ("grace time", 143, ["saved"]),
    ],
)
def test_the_sweep_saves_before_the_job_ends(warning, status, ending, tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "[a,b]", "SLURM_CPUS_PER_TASK": "4"}
    environment = {"PATH": f"{tmp_path}:{os.defpath}", **slurm}
    log = tmp_path / "log"
    log.touch()
    with subprocess.Popen(["bash", SCRIPT, "my space.yaml"], cwd=tmp_path, env=environment) as job:
        while job.poll() is None and len(log.read_text().splitlines()) < 3:
            time.sleep(0.05)
        (tmp_path / "job").write_text(str(job.pid))
        if warning == "grace time":
            os.killpg(int((tmp_path / "steps").read_text().split()[0]), signal.SIGTERM)
        else:
            job.send_signal(warning) if warning else (tmp_path / "finish").touch()
        assert job.wait(60) == status

    lines = log.read_text().splitlines()
    sweep, other, head = sorted(lines[:3])
    assert sweep == "autotune sweep my space.yaml --address a:20042"
    assert "--head --port=20042" in head
    assert "--address=a:20042" in other
    assert all(line.endswith("token=made-up") for line in (head, other))
    assert lines[3:] == ending
