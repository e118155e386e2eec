import json
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from autotune.config.loading import dump_config, load_run_config
from autotune.outside.command.restarts import discard_checkpoints
from autotune.store.run_folder import RunFolder
from autotune.verbs.opening import open_run

TRAINER = str(Path(__file__).with_name("fake_trainer.py"))
RESUMES = {"outside.resume_command": ["{command}", "--resume", "{checkpoint}"]}


def config_of(*arguments, **settings):
    command = ["{python}", "-S", TRAINER, "--dir={checkpoint_dir}", "--steps={steps}"]
    command += ["--lr={actor.lr}", "--kl={kl_coef}", *arguments]
    base = {"command": command, "steps": 60, "tracking": [], "outside.grace_s": 0.1}
    return load_run_config(None, base | {"actor.lr": 1e-4} | settings)


def run_through(config, path):
    folder = RunFolder(path)
    with closing(open_run(config, folder)) as run:
        seen = list(iter(run.advance, None))
        result = run.finish()
    assert seen == folder.read_metrics()[-len(seen) :] or not seen
    return folder, result


def launch(folder, number):
    return json.loads((folder.path / "trainer" / str(number) / "launch.json").read_text())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_of(path):
    eventually((path / "trainer" / "pids").exists)
    return [psutil.Process(pid) for pid in json.loads((path / "trainer" / "pids").read_text())]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("style", ["verl", "trl"])
def test_a_healthy_run_has_a_record_a_step_and_returns_its_last_checkpoint(tmp_path, style):
    folder, result = run_through(config_of("--format", style), tmp_path)
    metrics = folder.read_metrics()
    assert [record.step for record in metrics] == list(range(61))
    assert [record.step for record in metrics if record.score] == list(range(0, 61, 10))
    assert (result.status, result.healthy, result.kl) == ("completed", True, 0.03)
    assert (result.initial_score, result.score) == (0.2, 0.9)
    assert (folder.model_path / "weights").read_text() == "60"
    discard_checkpoints(folder)
    assert not list(tmp_path.rglob("weights")) and not folder.model_path.is_symlink()
    assert (tmp_path / "trainer" / "1.log").exists()


def test_without_validation_recent_reward_is_the_score(tmp_path):
    folder, result = run_through(config_of("--validates=0"), tmp_path)
    assert [record.step for record in folder.read_metrics() if record.score] == [15, 30, 45, 60]
    assert result.score == pytest.approx(0.9, abs=0.03)
    assert "training reward" in folder.read_incidents()[-1].message


def test_a_validation_at_the_start_alone_does_not_leave_the_run_unscored(tmp_path):
    _, result = run_through(config_of("--validates=2"), tmp_path)
    assert result.score == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("style", ["verl", "trl"])
def test_a_collapse_restarts_from_before_its_onset_with_the_remedy(tmp_path, style):
    config = config_of("--format", style, **RESUMES, **{"actor.lr": 1.6e-3})
    folder, result = run_through(config, tmp_path)
    (rollback,) = [one for one in folder.read_incidents() if one.action == "rollback"]
    assert rollback.restored_to in (10, 15)  # the last validation, or the last checkpoint
    again = launch(folder, 2)
    assert again["resume"].endswith(f"trainer/1/global_step_{rollback.restored_to}")
    remedy = {"actor.lr": float(again["lr"])}
    assert (remedy["actor.lr"], float(again["kl"])) == (config.actor.lr / 2, config.kl.coef)
    metrics = folder.read_metrics()
    assert [record.step for record in metrics] == list(range(61))
    assert min(record.score for record in metrics if record.score) == 0.2
    assert metrics[rollback.step + 1].policy_step == rollback.restored_to + 1
    assert (result.status, result.healthy, result.score) == ("completed", True, 0.9)
    assert result.settled == remedy


def test_without_a_resume_command_a_collapse_stops_and_returns_a_good_checkpoint(tmp_path):
    folder, result = run_through(config_of(**{"actor.lr": 1e-2}), tmp_path)
    assert (result.status, result.healthy, result.score) == ("stopped", True, pytest.approx(0.6))
    assert result.steps < 30
    assert (folder.model_path / "weights").read_text() == str(result.returned_step)


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_a_collapse_that_is_left_alone_is_not_healthy(tmp_path, mode):
    config = config_of(**RESUMES, **{"actor.lr": 1e-2, "watchdog.mode": mode})
    _, result = run_through(config, tmp_path)
    assert (result.status, result.healthy, result.steps) == ("completed", False, 60)
    assert (result.score, result.interventions) == (0.02, 0)


def test_a_crash_fails_the_run_and_quotes_the_first_error(tmp_path):
    config = config_of("--trouble=torch.OutOfMemoryError: CUDA out of memory", **RESUMES)
    _, result = run_through(config, tmp_path)
    assert (result.status, result.healthy, result.steps) == ("failed", False, 12)
    assert "CUDA out of memory" in result.reason
    assert "ActorDied" not in result.reason


@pytest.mark.parametrize("trouble", ["hang", "RuntimeError: NCCL error in allreduce"])
def test_a_hang_or_a_lost_node_restarts_from_the_last_checkpoint(tmp_path, trouble):
    silence = {"outside.silence_s": 2} if trouble == "hang" else {}
    folder, result = run_through(config_of(f"--trouble={trouble}", **RESUMES, **silence), tmp_path)
    assert (result.status, result.steps, result.interventions) == ("completed", 60, 0)
    assert launch(folder, 2)["resume"].endswith("global_step_10")


def test_output_without_metrics_is_a_failure(tmp_path):
    config = load_run_config(None, {"command": ["echo", "hello"]})
    _, result = run_through(config, tmp_path)
    assert result.status == "failed"
    assert "no metrics" in result.reason


def test_pruning_ends_every_process_and_keeps_no_checkpoint(tmp_path):
    with closing(open_run(config_of("--trouble=hang"), RunFolder(tmp_path))) as run:
        run.advance()
        processes = processes_of(tmp_path)
        result = run.finish(pruned="behind the others")
        assert not any(map(alive, processes))
    assert (result.status, result.reason) == ("stopped", "behind the others")
    assert not list(tmp_path.rglob("weights"))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_our_death_ends_every_process_and_the_moved_run_resumes(tmp_path, number, code):
    config, out = config_of("--trouble=hang", **RESUMES), tmp_path / "run"
    (tmp_path / "run.yaml").write_text(dump_config(config, tmp_path))
    autotune = Path(sys.executable).with_name("autotune")
    with subprocess.Popen([autotune, "train", tmp_path / "run.yaml", "--out", out]) as train:
        try:
            processes = processes_of(out)
            eventually(lambda: len(RunFolder(out).read_metrics()) == 13)
        finally:
            train.send_signal(number)
    assert train.returncode == code
    eventually(lambda: not any(map(alive, processes)))

    folder, result = run_through(config, out.rename(tmp_path / "moved"))
    assert launch(folder, 2)["resume"] == str(tmp_path / "moved/trainer/1/global_step_10")
    assert [(one.step, one.policy_step) for one in folder.read_metrics()] == [
        (step, step) for step in range(61)
    ]
    assert (result.status, result.initial_score) == ("completed", 0.2)
