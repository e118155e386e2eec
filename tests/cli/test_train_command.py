import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import autotune
from autotune.process.interrupts import deferred_signals
from tests.compat.surface import cli

AUTOTUNE = str(Path(sys.executable).with_name("autotune"))
RUN = ["train", "task=arithmetic", "algorithm=grpo", "steps=30", "tracking=[]"]


def run(*arguments, cwd, env=None):
    environment = os.environ | (env or {})
    return subprocess.run(
        [AUTOTUNE, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )


def imported(done):
    return {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}


def rewards(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [(row["step"], row.get("reward")) for row in map(json.loads, lines)]


def test_help_names_every_command_and_imports_nothing_heavy(tmp_path):
    done = run("--help", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    commands = "init sweep train status report ui export doctor data reward"
    assert all(command in done.stdout for command in commands.split())
    assert "typer" in imported(done)
    assert not imported(done) & {"torch", "ray", "optuna", "mlflow", "pydantic", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task=arithmetic", "actor.lrr=1"], "did you mean `actor.lr`"),
        (["task=arithmetic", "model.load_in_4bit=true"], "did you mean `model.quantization=nf4`"),
        (["task=arithmetic", "torch_dtype=bfloat16"], "did you mean `model.dtype`"),
        (["task=arithmetic", 'changes=["10:data.train=x"]'], "data.train cannot change during"),
        (["task=arithmetic", 'changes=["10:actor.lr=auto"]'], "it needs a number above 0"),
        (["task=arithmetic", 'changes=["10:actor.lr="]'], "it needs a number above 0"),
        (["missing.yaml"], "cannot read missing.yaml"),
        (["task=arithmetic", "steps", "3"], "KEY=VALUE"),
        (["task=arithmetic", "--preset", "bold"], "choose one of"),
        (["task=arithmetic", "data.train=missing.jsonl"], "missing.jsonl"),
        (["task=arithmetic", "model.path=./missing"], "missing"),
        (["task=arithmetic", "workers=1000", "data.batch_size=1000"], "this machine has"),
        (["task=arithmetic", "--address", "auto"], "`workers` of 2 or more"),
        (["task=arithmetic", "workers=2", "--address", "nonsense"], "HOST:PORT"),
        (["task=arithmetic", "workers=2", "--address", "ray://nonsense"], "Ray Client"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    cli("train", *arguments, codes=(2,))
    said = capsys.readouterr().err
    assert message in said and "Traceback" not in said
    assert list(tmp_path.iterdir()) == []


def test_a_run_never_overwrites_the_users_config(tmp_path):
    (tmp_path / "config.yaml").write_text("task: arithmetic  # mine")
    done = run("train", "config.yaml", "--out", ".", cwd=tmp_path)
    assert (done.returncode, "would overwrite" in done.stderr) == (2, True)
    assert (tmp_path / "config.yaml").read_text().endswith("# mine")


def test_another_trainer_package_is_named(tmp_path):
    (tmp_path / "trainer.py").touch()
    done = run("--help", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "trainer.py" in done.stderr) == (2, True)


def test_a_terminated_run_resumes_after_a_move_and_its_config_repeats_it(tmp_path):
    with subprocess.Popen([AUTOTUNE, *RUN, "--out", "a"], cwd=tmp_path) as process:
        metrics = tmp_path / "a" / "metrics.jsonl"
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size > 2000):
            time.sleep(0.005)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert 1 < len(rewards(moved)) < 31

    refused = run(*RUN, "actor.lr=0.5", "--out", "b", cwd=tmp_path)
    assert (refused.returncode, "actor.lr: 0.001 -> 0.5" in refused.stderr) == (2, True)
    resumed = run(*RUN, "--out", "b", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert resumed.returncode == 0
    assert not imported(resumed) & {"ray", "optuna", "mlflow"}

    repeated = autotune.train(moved / "config.yaml", out=tmp_path / "c")
    assert rewards(tmp_path / "c") == rewards(moved)
    assert repeated.test_score == json.loads((moved / "result.json").read_text())["test_score"]
    assert repeated.test_score > repeated.initial_test_score + 0.3


def test_a_closed_terminal_and_a_signal_to_every_process_still_let_the_run_save(tmp_path):
    (tmp_path / "r.py").write_text(
        "def compute_score(solution_str, ground_truth): return solution_str == ground_truth"
    )
    ours, theirs = pty.openpty()
    command = [AUTOTUNE, *RUN, "steps=999", "eval.prompts=16", "reward.function=r.py", "--out", "a"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    # The tests themselves may be running under `nohup`.
    hears_hangup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=hears_hangup, **streams) as process:
        metrics = tmp_path / "a" / "metrics.jsonl"
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size > 2000):
            if select.select([ours], [], [], 0.005)[0]:
                os.read(ours, 65536)
        children = psutil.Process(process.pid).children(recursive=True)
        os.close(ours), os.close(theirs)
        for one in (*children, process):
            one.send_signal(signal.SIGHUP)
    steps = list(map(json.loads, metrics.read_text().splitlines()))
    saved = json.loads((tmp_path / "a" / "checkpoint" / "state.json").read_text())
    assert saved["step"] == steps[-1]["step"] < 999
    assert not any(step.get("invalid_rewards") for step in steps)
    assert not any(one.is_running() for one in children)


def test_under_nohup_a_hangup_stops_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with deferred_signals() as stop:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, before)
    assert stop.signal is None
