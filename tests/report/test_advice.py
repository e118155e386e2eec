"""What a run or a study is told to change."""

import re
from typing import get_args

import pytest

from autotune.config import keys
from autotune.config.loading import load_run_config
from autotune.judge.learned import concluded
from autotune.report.advice import advice_for, why_no_winner
from autotune.store.run_records import Incident, RunResult, WhyNotLearned
from autotune.store.study_records import Manifest
from tests.search.support import trial
from trainer.signals import Signals

STEPS = [Signals(step, step, reward=0.5, update_kl=0.008) for step in range(1, 13)]
HACKED = {"healthy": False, "feasible": False}


def advice(*overrides, metrics=STEPS, incidents=(), **fields):
    known = {"status": "completed", "reward_kind": "checked", "gain": 0.0, "gain_error": 0.02}
    config = load_run_config(None, ["task=arithmetic", "actor.lr=auto", *overrides])
    return " ".join(advice_for(RunResult(**known | fields), config, metrics, incidents))


@pytest.mark.parametrize("why", sorted({*get_args(WhyNotLearned)} - {"rate_too_low"}))
@pytest.mark.parametrize("controller", ["adaptive", "hold"])
@pytest.mark.parametrize("rules", [[], ["collapse"], ["over_optimisation"]])
def test_advice_names_only_keys_that_exist_and_no_learning_rate_under_auto(why, controller, rules):
    held = Incident(step=3, rule="over_optimisation", action="adjust", message=".")
    fields = {"why_not_learned": why, "problems": rules, "problem_rules": rules, "kl": 9.0}
    said = advice(f"kl.controller={controller}", incidents=[held], **fields)
    named = set(re.findall(r"[a-z]+(?:\.[a-z_]+)+", said)) - {"incidents.jsonl"}
    assert named and named <= keys.fields().keys() - {"actor.lr"}
    assert all(float(size) < 0.008 for size in re.findall(r"target_kl=([\d.]*\d)", said))


def test_harm_is_met_with_the_setting_that_makes_this_runs_steps_smaller():
    assert "watchdog.guard.target_kl=0.002" in advice(problems=["it collapsed"])
    assert "lower actor.lr" in advice("actor.lr=0.01", why_not_learned="starting_model")
    assert "watchdog.mode=auto" in advice("actor.lr=0.01", "watchdog.mode=off", problems=["."])


@pytest.mark.parametrize(("early", "late"), [(0.1, 0.8), (0.9, 0.2)])
def test_responses_that_are_still_mostly_cut_off_are_named(early, late):
    metrics = [Signals(step, step, truncated=early if step < 7 else late) for step in range(1, 13)]
    assert ("80% of the responses were cut off" in advice(metrics=metrics)) == (late > early)
    assert "cut off" not in advice("task=sentiment", metrics=metrics)


def test_a_failing_reward_is_not_blamed_on_the_steps():
    said = advice("actor.lr=0.01", why_not_learned="unscored", gain=None, problems=["."])
    assert said.startswith("Mend the reward") and "actor.lr" not in said


def test_a_model_that_was_ruined_at_once_is_worse_and_not_short_of_signal():
    ruined = [Signals(step, step, reward=0.0, no_signal_groups=1.0) for step in range(1, 13)]
    result = RunResult(
        status="completed", reward_kind="checked", gain=-0.2, why_not_learned="worse"
    )
    config = load_run_config(None, ["task=arithmetic"])
    assert concluded(result, config, ruined).why_not_learned == "worse"


def test_a_training_reward_that_fell_is_said_to_have_fallen():
    fell = [Signals(step, step, reward=1.5 if step < 7 else 0.8) for step in range(1, 13)]
    logged = {"reward_kind": None, "gain": None, "validated": False}
    said = advice(metrics=fell, why_not_learned="too_few_prompts", **logged)
    assert said.startswith("The training reward ended at 0.800, down from 1.500.")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (HACKED | {"params": {"actor.lr": 4e-4}}, "search actor.lr below 4e-4"),
        (HACKED | {"params": {}}, "watchdog.guard.target_kl"),
        ({"feasible": False, "kl": 0.7}, "lowest KL was 0.700"),
        (HACKED | {"state": "failed", "reason": "out of memory"}, "out of memory"),
    ],
)
def test_without_a_winner_it_says_what_to_change(fields, words):
    manifest = Manifest(name="", trials=1, parameters={}, kl_budget=0.2, space={"actor.lr": "auto"})
    assert words in " ".join(why_no_winner(manifest, [trial(0, 0.9, **fields)]))
