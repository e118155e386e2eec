"""The user's code reaches a machine that does not have it."""

import os
import shutil

import pytest
import torch

from tests.algorithms.support import advantages, policy_loss
from trainer.config import TrainerConfig
from trainer.data.examples import Example, Message
from trainer.parallel.shipping import pack, unpack
from trainer.rewards.config import JudgeConfig, RewardConfig
from trainer.rewards.function import FunctionScorer


@pytest.fixture
def config(tmp_path):
    files = {
        "reward.py": "import json, helper\ndef score(solution_str, **_): return helper.value",
        "recipe.py": "from factor import k\nadvantage = lambda x: k * x.rewards_BT\n"
        "loss = lambda x: k * x.logprobs",
        "factor.py": "k = 3",
        "helper.py": "from package.inner import value",
        "package/inner.py": "value = 7",
        "private.py": "not_imported = True",
    }
    for name, text in files.items():
        (tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / name).write_text(text)
    return TrainerConfig(
        reward=RewardConfig(function=f"{tmp_path}/home/reward.py:score", monitor="a/model"),
        algorithm=f"{tmp_path}/home/recipe.py:advantage",
        actor={"loss": f"{tmp_path}/home/recipe.py:loss"},
    )


@pytest.mark.parametrize("machine", ["lacks it", "has an older copy"])
def test_the_file_travels_with_what_it_imports(config, machine, tmp_path):
    shipment = pack(config)
    if machine == "lacks it":
        shutil.rmtree(tmp_path / "home")
    else:
        (tmp_path / "home" / "package" / "inner.py").write_text("value = 1")

    there = unpack(shipment, config, tmp_path / "scratch")

    example = Example(messages=(Message("user", "hi"),), origin="test")
    assert FunctionScorer(there.reward.function, "reward.function", {}, 30)([example], ["x"]) == [7]
    assert there.reward.monitor == "a/model"
    assert not list((tmp_path / "scratch").rglob("private.py"))
    ones = torch.ones(1, 1, requires_grad=True)
    assert advantages(there.algorithm, ones, ones.bool(), torch.tensor([0])) == 3
    assert policy_loss(ones, ones, ones, there.actor).losses == 3


def test_a_package_travels_as_far_as_its_relative_imports_reach(tmp_path):
    files = {
        "pack/__init__.py": "BASE = 1",
        "pack/shared.py": "value = 2",
        "pack/private.py": "",
        "pack/rewards/near.py": "value = 4",
        "pack/rewards/main.py": "from .. import BASE, shared\nfrom .near import value\n"
        "def score(solution_str): return BASE + shared.value + value",
    }
    for name, text in files.items():
        (tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / name).write_text(text)
    config = TrainerConfig(reward={"function": f"{tmp_path}/home/pack/rewards/main.py:score"})
    shipment = pack(config)
    shutil.rmtree(tmp_path / "home")
    there = unpack(shipment, config, tmp_path / "scratch")
    example = Example(messages=(Message("user", "hi"),), origin="test")
    assert FunctionScorer(there.reward.function, "reward.function", {}, 30)([example], ["x"]) == [7]
    assert not list((tmp_path / "scratch").rglob("private.py"))


def test_a_shared_file_runs_in_place(config, tmp_path):
    assert unpack(pack(config), config, tmp_path / "scratch") == config


def test_the_judges_key_travels_but_is_never_shown(monkeypatch, tmp_path):
    config = TrainerConfig(reward=RewardConfig(judge=JudgeConfig(api_key_env="TEST_JUDGE_KEY")))
    monkeypatch.setenv("TEST_JUDGE_KEY", "made-up")
    shipment = pack(config)
    monkeypatch.delenv("TEST_JUDGE_KEY")
    unpack(shipment, config, tmp_path)
    assert os.environ["TEST_JUDGE_KEY"] == "made-up"
    assert "made-up" not in repr(shipment)
