"""One real sweep on Ray, with Optuna and MLflow, which is stopped and killed on the way."""

import contextlib
import ipaddress
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from autotune.config.loading import load_run_config
from autotune.store.study_folder import StudyFolder
from tests.search import processes
from tests.search.processes import AUTOTUNE, Sweep, finished, steps_taken
from tests.search.support import RATES, write_space
from trainer.inputs.setup import model_folder

TRIALS = 8
SPYING = os.pathsep.join(map(str, [Path(__file__).with_name("spy"), Path(__file__).parents[2]]))


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    home = tmp_path_factory.mktemp("sweep")
    study = home / "studies" / "space"
    sound = model_folder(load_run_config(None, ["task=arithmetic"]))
    shutil.copytree(sound, home / "torn")
    (home / "torn" / "model.safetensors").write_bytes(b"half a download")
    write_space(
        home,
        {**RATES, "model.path": [str(sound), "torn"], "reward.clip": [[0, 1], None]},
        {"steps": 24, "tracking": ["mlflow"], "checkpoint.every_steps": 10},
        trials=TRIALS,
        baselines=["conservative", "aggressive"],
        sampler="qmc",
        resources={"concurrent": 2},
    )
    env = {"PYTHONPATH": SPYING, "SPY_LOG": str(home / "spy.txt")}
    seen = SimpleNamespace(home=home, study=study, sockets=set(), survivors=[], finished={})

    def look():
        for process in [sweep.process, *sweep.family]:
            with contextlib.suppress(psutil.Error):
                for socket in process.net_connections():
                    seen.sockets |= {end.ip for end in (socket.laddr, socket.raddr) if end}

    with Sweep(home, "space.yaml", env=env) as sweep:
        assert sweep.wait_for(lambda: steps_taken(study, 0) + steps_taken(study, 1) >= 2)
        os.killpg(sweep.process.pid, signal.SIGTERM)
        seen.stop_code, seen.stop_output = sweep.wait(), sweep.output
        runs = [StudyFolder(study).run(number) for number in (0, 1)]
        saved = [run.checkpoints.read() for run in runs]
        seen.saved = [(c.step if c else 0, steps_taken(study, n)) for n, c in enumerate(saved)]
        seen.survivors += sweep.survivors(patience_s=0)

    with Sweep(home, "space.yaml", env=env) as sweep:
        assert sweep.wait_for(lambda: finished(study))
        look()
        sweep.kill()
        seen.finished |= finished(study)
        seen.survivors += sweep.survivors()

    with Sweep(home, "space.yaml", env=env) as sweep:
        assert sweep.wait_for(lambda: list(study.glob("trials/*/.holder")) and sweep.family)
        seen.second = subprocess.run(
            [AUTOTUNE, "sweep", "space.yaml"], cwd=home, capture_output=True, text=True
        )
        sweep.wait_for(look, every_s=0.5)
        seen.code, seen.output = sweep.wait(), sweep.output
        seen.survivors += sweep.survivors(patience_s=0)
    seen.trials = StudyFolder(study).read_trials()
    return seen


def test_sigterm_to_the_process_group_saves_every_step_first(story):
    assert story.stop_code == 143
    assert "The same command resumes" in story.stop_output
    assert all(checkpoint == taken for checkpoint, taken in story.saved)
    assert any(taken for _, taken in story.saved)


def test_it_ends_with_exactly_the_trials_asked_for_and_optuna_agrees(story):
    assert story.code == 0, story.output
    processes.assert_whole(story.study, TRIALS)


def test_mlflow_agrees(story):
    processes.assert_mlflow_agrees(story.study)


def test_a_kill_loses_no_finished_trial_and_reruns_none(story):
    assert story.finished.items() <= finished(story.study).items()


def test_baselines_run_first_and_in_full(story):
    first = [(trial.baseline, trial.state, trial.steps) for trial in story.trials[:3]]
    assert first == [(name, "complete", 24) for name in ("yours", "conservative", "aggressive")]


def test_a_trial_that_crashes_is_failed_with_its_reason_and_the_rest_go_on(story):
    torn = [t for t in story.trials if str(t.params["model.path"]).endswith("torn")]
    assert torn
    assert [t for t in story.trials if t.state == "failed"] == torn
    assert all("torn" in t.reason or "Safetensor" in t.reason for t in torn), torn


def test_the_answer_is_in_best_yaml_the_status_and_a_report(story):
    best = max((t for t in story.trials if t.state == "complete"), key=lambda t: t.score)
    best = story.trials[0] if story.trials[0].comparison.tied else best
    status = subprocess.run([AUTOTUNE, "status", story.study, "--json"], capture_output=True)
    assert json.loads(status.stdout)["best"]["score"] == best.score
    config = StudyFolder(story.study).run(json.loads(status.stdout)["best"]["number"]).config_path
    assert load_run_config(story.study / "best.yaml") == load_run_config(config)
    assert (story.home / "reports" / "space.html").is_file()


def test_the_terminal_is_free_of_library_noise(story):
    assert not [word for word in ("pid=", "Traceback", "INFO") if word in story.output]


def test_a_second_process_is_refused(story):
    assert story.second.returncode == 2
    assert "is in use by process" in story.second.stderr


def test_nothing_is_left_running(story):
    assert story.survivors == []


def test_it_listens_on_loopback_only_and_contacts_nothing_else(story):
    addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in story.sockets]
    assert addresses
    assert all(address.is_loopback for address in addresses)
    lines = (story.home / "spy.txt").read_text().splitlines()
    started = "\n".join(line for line in lines if line.startswith("started"))
    assert "agent.py" in started and "default_worker.py" in started and "mirrors" in started
    # This is the process that would ask the cloud's metadata addresses.
    assert "dashboard.py" not in started
    named = {line.split(" ", 1)[1] for line in lines if line.startswith("socket.")}
    assert named <= {"127.0.0.1", "::1", "localhost"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("actor.lrr=1", "did you mean `actor.lr`"),
        ("model.path=./nowhere", "nowhere"),
        ("workers=4096", "cannot fit this machine"),
        ("--budget=3gpu-hours", "no trial uses a GPU"),
        ("--budget=soon", "is not a budget"),
        ("--address=nonsense", "HOST:PORT"),
    ],
)
def test_bad_input_gets_one_message_before_ray_starts(tmp_path, argument, message):
    write_space(tmp_path, base={"data.batch_size": 4096, "model.device": "cpu"})
    env = {"PYTHONPATH": SPYING, "SPY_LOG": str(tmp_path / "spy")}
    with Sweep(tmp_path, "space.yaml", argument, env=env) as sweep:
        assert sweep.wait() == 2
    assert message in sweep.output and sweep.output.count("error:") == 1
    assert "agent.py" not in (tmp_path / "spy").read_text()
    assert not list(tmp_path.glob("studies/*/study.json"))


def test_a_dry_run_shows_the_plan_and_writes_nothing(tmp_path):
    write_space(tmp_path, {**RATES, "kl.target": [0.05, 0.1]})
    with Sweep(tmp_path, "space.yaml", "--dry-run", "--trials", "5") as sweep:
        assert sweep.wait() == 0
    assert "5 trials of 8 steps" in sweep.output
    assert "`kl.target` is swept but cannot matter" in sweep.output
    assert not (tmp_path / "studies").exists()
