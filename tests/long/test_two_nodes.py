"""Sweeps that join a Ray cluster of two nodes on loopback. Takes a few minutes."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from autotune.cluster import leftovers
from autotune.cluster.connection import local_only
from autotune.store.run_folder import RunFolder
from autotune.store.study_folder import StudyFolder
from tests.search import processes
from tests.search.processes import Sweep, finished, holder, steps_taken
from tests.search.support import write_space

LOST_AFTER_5_S = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 5,
}


@pytest.fixture
def term_blocked():
    """As `examples/slurm.sbatch` starts Ray. Ask for it before `cluster`, and call it after."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    yield (unblock := lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before))
    unblock()


@pytest.fixture
def cluster(monkeypatch):
    # Ray would advertise this cluster to the whole machine, in a folder that may not exist.
    monkeypatch.setattr("ray._private.utils.write_ray_address", lambda *_: None)
    # The sweep inherits the token and the loopback switch from this block, as from a user's shell.
    with leftovers.scratch_folder() as scratch, local_only(scratch):
        from ray import _raylet
        from ray.cluster_utils import Cluster

        _raylet.AuthenticationTokenLoader.instance().reset_cache()
        node = {"num_cpus": 2, "resources": {"TPU": 0}, "temp_dir": str(scratch)}
        head = node | {"include_dashboard": False, "_system_config": LOST_AFTER_5_S}
        ray = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
        yield SimpleNamespace(ray=ray, second=ray.add_node(**node), scratch=scratch)
        ray.shutdown()


def workers(cluster):
    marked = leftovers.marked_processes(cluster.scratch)
    return [process for process in marked if process.name().startswith("ray::Worker")]


def test_two_worker_trials_survive_a_lost_worker_and_then_a_lost_node(tmp_path, cluster):
    study = tmp_path / "studies" / "space"
    base = {"workers": 2, "steps": 24, "checkpoint.every_steps": 4, "tracking": ["mlflow"]}
    write_space(tmp_path, base=base, trials=5, scheduler="none", sampler="qmc")

    def training():
        running = [t.number for t in StudyFolder(study).read_trials() if t.state == "running"]
        return [number for number in running if 5 <= steps_taken(study, number) <= 16]

    with Sweep(tmp_path, "space.yaml", "--address", cluster.ray.address) as sweep:
        assert sweep.wait_for(lambda: training() and len(workers(cluster)) == 4), sweep.output
        workers(cluster)[0].kill()
        assert sweep.wait_for(lambda: finished(study) and training()), sweep.output
        before = finished(study)
        cluster.ray.remove_node(cluster.second, allow_graceful=False)
        assert sweep.wait() == 0, sweep.output
    trials = processes.assert_whole(study, 5)
    assert [(trial.state, trial.steps) for trial in trials] == [("complete", 24)] * 5
    assert before.items() <= finished(study).items()
    incidents = [i for t in trials for i in StudyFolder(study).run(t.number).read_incidents()]
    assert "worker_lost" in {incident.rule for incident in incidents}
    processes.assert_mlflow_agrees(study)


def test_a_trial_that_is_killed_and_then_hangs_goes_on_and_sigusr1_saves_it(tmp_path, cluster):
    study = tmp_path / "studies" / "space"
    base = {"steps": 2000, "checkpoint.every_steps": 4, "parallel.timeout_s": 60}
    write_space(tmp_path, base=base, trials=1)
    with Sweep(tmp_path, "space.yaml", "--address", cluster.ray.address) as sweep:
        for blow in (signal.SIGKILL, signal.SIGSTOP, None):
            goal = steps_taken(study, 0) + 8
            assert sweep.wait_for(lambda goal=goal: steps_taken(study, 0) >= goal), sweep.output
            os.kill(*(holder(study, 0).pid, blow) if blow else (sweep.process.pid, signal.SIGUSR1))
        assert sweep.wait() == 143
    run = StudyFolder(study).run(0)
    steps = [signals.step for signals in run.read_metrics()]
    assert steps == list(range(run.checkpoints.read().step + 1))
    losses = [i.message for i in run.read_incidents() if i.rule == "worker_lost"]
    assert "parallel.timeout_s" in losses[-1]


def test_pre_emption_reaches_ray_first_and_then_ray_is_gone(tmp_path, term_blocked, cluster):
    term_blocked()
    study = tmp_path / "studies" / "space"
    write_space(tmp_path, base={"steps": 2000, "checkpoint.every_steps": 1000}, trials=1)

    def signal_ray(number):
        spared = (os.getpid(), sweep.process.pid)
        for process in leftovers.marked_processes(cluster.scratch):
            if process.pid not in spared:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)

    with Sweep(tmp_path, "space.yaml", "--address", cluster.ray.address) as sweep:
        assert sweep.wait_for(lambda: steps_taken(study, 0) >= 2), sweep.output
        signal_ray(signal.SIGTERM)
        goal = steps_taken(study, 0) + 4
        assert sweep.wait_for(lambda: steps_taken(study, 0) >= goal), sweep.output
        sweep.process.terminate()
        assert sweep.wait() == 143
    saved = StudyFolder(study).run(0).checkpoints.read().step
    assert saved == steps_taken(study, 0)
    assert "worker_lost" not in {i.rule for i in StudyFolder(study).run(0).read_incidents()}
    with Sweep(tmp_path, "space.yaml", "--address", cluster.ray.address) as sweep:
        assert sweep.wait_for(lambda: steps_taken(study, 0) > saved), sweep.output
        signal_ray(signal.SIGKILL)
        assert sweep.wait() == 1
    assert "has shut down" in sweep.output and "The same command resumes" in sweep.output


def test_one_run_spreads_its_workers_over_both_nodes(tmp_path, cluster):
    settings = ["task=arithmetic", "steps=12", "workers=3", "tracking=[]"]
    command = [Path(sys.executable).with_name("autotune"), "train"]
    options = ["--address", cluster.ray.address, "--out", tmp_path / "run"]
    subprocess.run([*command, *settings, *options], check=True)
    result = RunFolder(tmp_path / "run").read_result()
    assert (result.status, result.steps) == ("completed", 12)
    assert result.test_score > result.initial_test_score


def test_a_study_folder_that_the_nodes_do_not_share_is_refused(tmp_path, cluster):
    write_space(tmp_path)
    # Through this link, each process sees its own working directory.
    with Sweep(
        tmp_path, "space.yaml", "--address", cluster.ray.address, "--study", "/proc/self/cwd/study"
    ) as sweep:
        assert sweep.wait() == 2
    assert "cannot see /proc/self/cwd/study" in sweep.output
