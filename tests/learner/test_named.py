"""Reward components, validation sets, pass@k, and training responses as text."""

import itertools
import math
from dataclasses import replace
from statistics import fmean, stdev

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.store.run_records import HeldOut
from tests.learner.support import make_config, make_learner
from trainer.config import EvalConfig
from trainer.inputs.setup import prepare
from trainer.interface import filled
from trainer.learner import LocalLearner
from trainer.signals import Signals
from trainer.step.estimates import named_figures, pass_at

approx = pytest.approx
REWARD = """
def compute_score(solution_str, ground_truth):
    if solution_str.endswith("7"):
        return None
    extra = {"long": 1.0} if len(solution_str) > 1 else {}
    right = float(solution_str == str(ground_truth))
    return {"score": right + 0.1 * len(solution_str), "chars": len(solution_str), **extra}
"""


@pytest.fixture(scope="module")
def with_components(tmp_path_factory):
    path = tmp_path_factory.mktemp("reward") / "reward.py"
    path.write_text(REWARD)
    return {"reward.function": str(path), "algorithm": "grpo", "kl.placement": "loss"}


def figures(values, n, **config):
    sets = ["all"] * (len(values) // n)
    return named_figures(values, [{}] * len(values), sets, EvalConfig(n=n, **config))


def test_signals_survive_as_a_flat_row():
    named = {"reward/a/b": 1.0, "score/math": 0.5, "pass@4": 0.7, "error/pass@4": 0.1}
    signals = Signals(step=3, kl=0.25, named=named)
    assert signals.row() == {"step": 3, "kl": 0.25, **named}
    assert Signals.of_row(signals.row() | {"unknown": 1}) == signals


@pytest.mark.parametrize("filtered", [False, True])
def test_responses_carry_their_reward_components_and_advantage(with_components, filtered):
    values = {"advantage.divide_by_std": False, "advantage.filter_groups": filtered}
    learner = make_learner(with_components | values | {"rollout.n": 16})
    batch = learner.collect()
    assert {one.advantage for one in learner.responses(batch)} == {None}
    signals = learner.update(batch)
    responses = learner.responses(batch)
    scored = [one for one in responses if not one.response.endswith("7")]
    assert 0 < len(scored) < len(responses)
    assert all(one.reward is one.advantage is None for one in responses if one not in scored)
    for one in scored:
        group = [other for other in scored if other.group == one.group]
        assert {other.prompt for other in group} == {one.prompt}
        assert one.components["chars"] == len(one.response)
        assert ("long" in one.components) == (len(one.response) > 1)
        if len(group) > 1:
            assert one.advantage == approx(one.reward - fmean(o.reward for o in group), abs=1e-6)
    if not filtered:
        assert signals.named["reward/chars"] == approx(fmean(len(one.response) for one in scored))
        assert signals.named["reward/long"] == 1


def test_each_validation_set_has_its_own_score(with_components):
    config = make_config(with_components)
    setup = prepare(config)
    val = tuple(replace(one, held_out_set="ab"[row >= 12]) for row, one in enumerate(setup.val))
    evaluation = LocalLearner(config, replace(setup, val=val)).evaluate("val")
    rewards = filled(evaluation.rewards)
    for name, valid in (("a", rewards[:12]), ("b", rewards[12:])):
        assert evaluation.named[f"score/{name}"] == approx(fmean(valid))
        assert evaluation.named[f"error/score/{name}"] == approx(stdev(valid) / len(valid) ** 0.5)
    assert evaluation.named["val_reward/long"] == 1


def test_unscored_responses_count_alike_in_the_score_and_in_each_prompts_share(with_components):
    one, many = (make_learner(with_components | {"eval.n": n}).evaluate("val") for n in (1, 6))
    assert many.unscored
    assert fmean(many.prompt_scores) == approx(many.score)
    assert fmean(HeldOut.of(0, "returned", many).by_prompt["score"]) == approx(many.score, 1e-5)
    assert repr(many.first_rewards) == repr(one.rewards)


def test_more_responses_keep_one_figure_for_each_prompt():
    one, many = (make_learner({"eval.n": n}).evaluate("val") for n in (1, 6))
    assert not one.named
    assert len(many.rewards) == len(many.lengths) == len(one.rewards)
    assert many.samples == one.samples
    assert many.score_error < one.score_error
    passes = [many.named[f"pass@{k}"] for k in (1, 2, 4, 6)]
    assert passes == sorted(set(passes))
    assert passes[0] == approx(many.score)
    assert passes[-1] == approx(fmean(reward > 0 for reward in many.rewards))


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_mean_over_every_choice_of_k_responses(passed, k):
    k = min(k, len(passed))
    expected = fmean(map(any, itertools.combinations(passed, k)))
    assert pass_at(k, sum(passed), len(passed)) == approx(expected)


def test_only_the_whole_reward_passes():
    rewards = [0.1, 0.7 + 0.2 + 0.1, -1, math.nan]
    assert figures(rewards, 2)["pass@2"] == 0.5
    assert figures(rewards, 2, pass_reward=2)["pass@2"] == 0
    assert figures([math.nan] * 4, 2) == {}


def test_the_standard_error_is_the_spread_of_the_figure_between_samples_of_prompts():
    generator, found = np.random.default_rng(0), []
    for _ in range(300):
        chances = generator.beta(0.3, 0.3, (40, 1))
        rewards = (generator.random((40, 8)) < chances).astype(float).flatten().tolist()
        found.append(figures(rewards, 8))
    for name in ("score/all", "pass@4"):
        stated = fmean(one[f"error/{name}"] for one in found)
        assert stated == approx(stdev(one[name] for one in found), rel=0.12)


def test_greedy_evaluation_refuses_several_responses():
    with pytest.raises(ValueError, match="same response"):
        make_config({"eval.greedy": True, "eval.n": 4})
