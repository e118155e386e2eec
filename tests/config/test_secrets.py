"""Secrets are planted in every place that holds one, and looked for in every byte that leaves."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from autotune.config.loading import load_run_config
from autotune.process.redaction import HIDDEN, hide, remember
from autotune.report.html import write_report
from autotune.report.mirrors.to_mlflow import MlflowMirror
from autotune.report.overview import read_overview
from autotune.report.summary import print_summary, status_json
from autotune.store.study_records import Range
from tests.report.folders import make_study

MARK = b"plantd"
TRAINER = """
import os, sys
for step in range(1, 4):
    print('{"step": %d, "reward": 0.5}' % step)
raise RuntimeError(f"refused {sys.argv[2]}, {os.environ['TEAM']} and {os.environ['MY_JUDGE']}")
"""


def planted(tag):
    """`tag` keeps one test's secrets from being known to this process through another's."""
    return {
        "reward": {
            "function_kwargs": {"api_key": f"plantd{tag}a", "headers": {"X-Team": f"plantd{tag}b"}},
            "judge": {
                "url": f"http://plantd{tag}c@127.0.0.1:1/v1?api-key=plantd{tag}d",
                "api_key_env": "MY_JUDGE",
            },
        },
        "notify": {"webhook": f"http://127.0.0.1:1/T1/plantd{tag}e"},
        "command": [
            sys.executable,
            "train.py",
            "--token",
            f"plantd{tag}f",
            f"--db_password=plantd{tag}g",
        ],
        "outside": {"env": {"TEAM": f"plantd{tag}h1"}},
    }


def mode(path):
    return os.stat(path).st_mode & 0o777


def leaks(*paths):
    files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
    assert all(path.exists() for path in paths)
    return [str(file) for file in files if MARK in file.read_bytes()]


@pytest.mark.parametrize(
    "text",
    [
        "https://user:%s@host/v1",
        "POST https://host/v1?api-version=2024-01-01&code=%s failed",
        "https://hooks.slack.com/services/T1/B2/%s",
        "headers were {'Authorization': 'Bearer %s'}",
        'reward.function_kwargs={"strict": true, "openaiKey": "%s"}',
        "bash -c 'HF_TOKEN=%s python train.py'",
        "python train.py --api-key %s --steps 3",
        "X-Api-Key: %s",
        "Incorrect key sk-proj-%s.",
    ],
)
def test_a_secret_is_known_by_its_name_place_or_shape(text):
    shown = hide(text % "unseen12345678")
    assert "unseen" not in shown
    assert HIDDEN in shown
    assert hide(shown) == shown


@pytest.mark.parametrize(
    "value",
    [
        "KeyError: 'reward'; KL per token: 0.00012345, max_tokens=100000, forward_pass=fused",
        "prompt_key=question eos_token=</s> --token={hf_token} --token $HF_TOKEN use_auth=true",
        "http://127.0.0.1:8000/v1?api-version=2024-01-01",
        {"reward.judge.api_key_env": "MY_JUDGE", "ignore_keys": ["data.image_key"], "top_k": 5},
        {"stop_token": "</answer>", "keys": ["a", "b"], "model.max_tokens": 1_000_000},
    ],
)
def test_what_only_resembles_one_is_shown(value):
    assert hide(value) == value


def test_a_known_secret_is_hidden_bare_encoded_and_cut_short():
    remember({"password": "open/sesame+now"})
    for text in ("open/sesame+now", "open%2Fsesame%2Bnow", "open/sesa…"):
        assert hide(f"not {text} again").replace("…", "") == f"not {HIDDEN} again"


def test_no_view_or_tracker_of_a_study_holds_a_secret(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    from autotune.report.mirrors.to_wandb import WandbMirror

    config, swept = planted("S"), "outside.values.hub_token"
    trials = [
        {"params": {swept: "plantdSi"}, "config": config, "rollback": True},
        {"params": {swept: "plantdSj"}, "config": config, "state": "failed"},
    ]
    command = ["sweep", "s.yaml", f"notify={json.dumps(config['notify'])}"]
    command += [
        f"reward={json.dumps(config['reward'])}",
        f"command={json.dumps(config['command'])}",
    ]
    study = make_study(
        tmp_path / "study",
        trials,
        parameters={swept: Range(choices=["plantdSi", "plantdSj"])},
        command=command,
        space={"reward.function_kwargs.api_key": "plantdSa"},
    )
    study.best_path.write_text(yaml.safe_dump(config))
    # The first release wrote errors down as they came.
    for path in study.path.rglob("*.json*"):
        record = path.read_text().replace('"reason": null', '"reason": "401 for plantdSa"')
        path.write_text(record.replace("rolled back", "rolled back after plantdSa"))
    before = set(study.path.iterdir())

    write_report(study, tmp_path / "report.html")
    print_summary(study)
    (tmp_path / "terminal").write_text(capsys.readouterr().out + status_json(study))
    for mirror in (MlflowMirror, WandbMirror):
        mirror(study).sync(read_overview(study), last=True)

    trackers = set(study.path.iterdir()) - before
    assert {"mlflow.db", "wandb"} <= {path.name for path in trackers}
    assert leaks(tmp_path / "report.html", tmp_path / "terminal", *trackers) == []
    assert HIDDEN.encode() in (study.path / "mlflow.db").read_bytes()
    assert leaks(study.best_path)


def test_a_run_shows_and_sends_no_secret_and_still_gets_them(tmp_path):
    config = planted("R") | {"tracking": []}
    config["notify"]["command"] = ["tee", "-a", "notified"]
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    (tmp_path / "train.py").write_text(TRAINER)

    def autotune(line):
        program = [sys.executable, "-c", "from autotune.cli.main import main; main()"]
        environment = os.environ | {"MY_JUDGE": "plantdRk"}
        done = subprocess.run(
            program + line.split(), cwd=tmp_path, env=environment, capture_output=True, umask=0o002
        )
        assert MARK not in done.stdout + done.stderr
        return done

    assert HIDDEN.encode() in autotune("train run.yaml --dry-run").stdout
    assert b"refused <hidden>, <hidden> and <hidden>" in autotune("train run.yaml --out run").stdout
    assert (
        b"api_key"
        in autotune("train run.yaml --out run reward.function_kwargs.api_key=plantdRz").stderr
    )
    autotune("report run -o report.html")
    assert (
        leaks(tmp_path / "notified", tmp_path / "report.html", tmp_path / "run/result.json") == []
    )
    kept = load_run_config(tmp_path / "run/config.yaml")
    assert kept.reward.function_kwargs == config["reward"]["function_kwargs"]
    assert list(kept.command) == config["command"]
    assert {mode(file) for file in leaks(tmp_path / "run")} == {0o600}
    assert {mode(tmp_path / name) for name in ("report.html", "run/result.json")} == {0o664}


@pytest.mark.parametrize(
    ("setting", "umask", "expected"),
    [
        ("seed=1", 0o002, 0o664),
        ("seed=1", 0o027, 0o640),
        ("reward.function_kwargs.password=abc", 0o002, 0o600),
        ("outside.env.TEAM=blue", 0o002, 0o600),
    ],
)
def test_a_config_follows_the_umask_unless_it_holds_a_secret(tmp_path, setting, umask, expected):
    script = (
        "import pathlib; from autotune.config.loading import dump_config, load_run_config\n"
        "from autotune.store.files import write_atomic\n"
        f"config = load_run_config(None, ['task=arithmetic', {setting!r}])\n"
        "write_atomic(pathlib.Path('config.yaml'), dump_config(config, pathlib.Path()))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, umask=umask, check=True)
    assert mode(tmp_path / "config.yaml") == expected
