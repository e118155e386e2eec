import sys
from pathlib import Path

import pytest

from autotune.config.loading import load_run_config
from autotune.config.search_space import load_search_space
from autotune.outside.command.placeholders import Filler, check_command, reaches
from trainer.errors import InputError

EXAMPLES = Path(__file__).parents[2] / "examples"


def filled(*command, **settings):
    config = load_run_config(None, {"command": list(command)} | settings)
    return Filler(config).arguments(config.command)


def test_a_value_stays_one_argument_and_is_not_filled_in_again():
    text = "a b; $(touch x) {seed}"
    assert filled("{python}", "--note={note}", **{"outside.values.note": text}) == [
        sys.executable,
        f"--note={text}",
    ]


def test_a_placeholder_may_be_our_key_an_alias_or_verls_key():
    names = ("{kl.coef}", "{kl_coef}", "{algorithm}", "{algorithm.adv_estimator}", "{reward.clip}")
    assert filled(*names, kl_coef=0.5) == ["0.5", "0.5", "ppo", "gae", "null"]


def test_other_braces_are_left_alone():
    others = ['{"a": {"b": 1}}', "${trainer.project_name}", "{}"]
    assert filled(*others, "{{seed}}") == [*others, "{seed}"]


def test_yaml_numbers_and_unquoted_placeholders_are_arguments(tmp_path):
    (tmp_path / "run.yaml").write_text("command: [run, --n, 8, --fast, true, {seed}]")
    assert load_run_config(tmp_path / "run.yaml").command[2:] == ("8", "--fast", "true", "{seed}")


def test_the_gpus_are_those_that_the_trial_was_given(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert filled("{gpus}") == ["2"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": "python train.py"}, "no shell"),
        ({"command": ["python train.py"]}, "each argument on its own"),
        ({"command": ["no-such-trainer"]}, "not found"),
        ({"command": ["echo", "{actor.lrr}"]}, "did you mean `actor.lr`"),
        ({"command": ["echo", "{checkpoint}"]}, "only known to"),
        ({"command": ["echo", "{command}"]}, "whole argument of"),
        ({"command": ["echo"], "outside.values.top_p": 1}, "never passed on"),
        ({"command": ["echo"], "outside.cwd": "no-such-folder"}, "not a folder"),
        ({"command": ["echo"], "outside.resume_command": ["echo"]}, "must pass on"),
        ({"command": ["echo"], "outside.resume_command": ["echo", "{checkpoint}"]}, "looked for"),
    ],
)
def test_a_command_that_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        check_command(load_run_config(None, settings))


@pytest.mark.parametrize("name", ["trl_sweep.yaml", "verl_sweep.yaml"])
def test_the_examples_pass_on_all_that_they_sweep(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "venvs/verl/bin").mkdir(parents=True)
    (tmp_path / "venvs/verl/bin/python").symlink_to(sys.executable)
    space = load_search_space(EXAMPLES / name)
    check_command(space.base)
    assert all(reaches(space.base, space.base.command, key) for key in space.parameters)
    assert not reaches(space.base, ["train"], "actor.lr")
