"""Reward components, validation sets, pass@k, and training responses as text."""

import itertools
import math
from statistics import fmean, stdev

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.learner.support import make_config, make_learner
from trainer.config import EvalConfig
from trainer.signals import Signals
from trainer.step.estimates import named_figures, pass_at
from trainer.step.score import Rewards

approx = pytest.approx


def figures(values, n, **config):
    rewards = Rewards(tuple(values), [{}] * len(values))
    return named_figures(rewards, ["all"] * (len(values) // n), EvalConfig(n=n, **config))


def test_signals_survive_as_a_flat_row():
    named = {"reward/a/b": 1.0, "score/math": 0.5, "pass@4": 0.7, "error/pass@4": 0.1}
    signals = Signals(step=3, kl=0.25, named=named)
    assert signals.row() == {"step": 3, "kl": 0.25, **named}
    assert Signals.of_row(signals.row() | {"unknown": 1}) == signals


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
