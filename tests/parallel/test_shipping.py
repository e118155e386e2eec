"""The user's reward code reaches a machine that does not have it."""

import os
import shutil

import pytest

from trainer.data.examples import Example, Message
from trainer.parallel.shipping import pack, unpack
from trainer.rewards.config import JudgeConfig, RewardConfig
from trainer.rewards.function import FunctionScorer


@pytest.fixture
def config(tmp_path):
    files = {
        "reward.py": "import json, helper\ndef score(solution_str, **_): return helper.value",
        "helper.py": "from package.inner import value",
        "package/inner.py": "value = 7",
        "private.py": "not_imported = True",
    }
    for name, text in files.items():
        (tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / name).write_text(text)
    return RewardConfig(function=f"{tmp_path}/home/reward.py:score", monitor="a/model")


@pytest.mark.parametrize("machine", ["lacks it", "has an older copy"])
def test_the_file_travels_with_what_it_imports(config, machine, tmp_path):
    shipment = pack(config)
    if machine == "lacks it":
        shutil.rmtree(tmp_path / "home")
    else:
        (tmp_path / "home" / "package" / "inner.py").write_text("value = 1")

    there = unpack(shipment, config, tmp_path / "scratch")

    example = Example(messages=(Message("user", "hi"),), origin="test")
    assert FunctionScorer(there.function, "reward.function", {}, 30)([example], ["x"]) == [7]
    assert there.monitor == "a/model"
    assert not list((tmp_path / "scratch").rglob("private.py"))


def test_a_shared_file_runs_in_place(config, tmp_path):
    assert unpack(pack(config), config, tmp_path / "scratch") == config


def test_the_judges_key_travels_but_is_never_shown(monkeypatch, tmp_path):
    config = RewardConfig(judge=JudgeConfig(api_key_env="TEST_JUDGE_KEY"))
    monkeypatch.setenv("TEST_JUDGE_KEY", "made-up")
    shipment = pack(config)
    monkeypatch.delenv("TEST_JUDGE_KEY")
    unpack(shipment, config, tmp_path)
    assert os.environ["TEST_JUDGE_KEY"] == "made-up"
    assert "made-up" not in repr(shipment)
